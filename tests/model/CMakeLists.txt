# A model must hold, and must fail without each of the safeguards that its macros take out.
function(add_model model)
  foreach(macro "" ${ARGN})
    string(JOIN . name model ${model} ${macro})
    add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check
      ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml ${macro})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  endforeach()
endfunction()

add_model(steps NO_CREDIT NO_MEMBER_CHECK GONE_BEFORE_ABORT)
add_model(zero_copy NO_CREDIT NO_REVOCATION)
add_model(marks EARLY_FLAG NO_MARK BLIND_MARK FIRST_BLOCK)
add_model(going_on NO_CONSENSUS BLIND_WITHDRAWAL)
add_model(low_latency NO_CREDIT NO_TAG NO_EMPTYING NO_FENCE BLIND_MASK NO_REPLAY NO_SETTLING
  NO_SILENCE NO_CLEARING BLIND_FLAG)
