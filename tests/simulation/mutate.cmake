# Writes `copy`, which is `original` with `instead` in place of `safeguard`.
file(READ ${original} text)
string(FIND "${text}" "${safeguard}" place)
if(place EQUAL -1)
  message(FATAL_ERROR "${original} no longer has \"${safeguard}\": see tests/simulation/CMakeLists.txt")
endif()
string(REPLACE "${safeguard}" "${instead}" text "${text}")
file(WRITE ${copy} "${text}")
