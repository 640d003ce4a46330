// The sanitizers' settings. They are compiled in, so that they hold for every process of a test.

extern "C" {

/// Beside AddressSanitizer, GCC's UBSan prints to standard error whatever log_path says. So it
/// aborts, and AddressSanitizer reports that in the right place.
const char* __asan_default_options() { return "handle_abort=1"; }
const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }

/// Debian 12's c-ares leaks a few bytes each time that gRPC resolves "localhost".
const char* __lsan_default_suppressions() { return "leak:libcares.so\n"; }

/// By default every process sleeps for a second as it exits.
const char* __tsan_default_options() { return "atexit_sleep_ms=0"; }

/// These libraries are not instrumented. ThreadSanitizer sees their calls of memcpy, free and the
/// like, but not the atomics that order those calls. Their callbacks into our code stay checked.
///
/// For the same reason it misses that gRPC closes a socket which we have accepted. It does not know
/// memfd_create either, so it takes a later file with the same number for that socket. Nor does it
/// see the count of references by which gRPC orders a reactor's OnDone() after its creation.
///
/// gRPC joins a finished poller only later, which a supervisor that hands over does not wait for.
const char* __tsan_default_suppressions() {
  return "race:accept4\n"
         "race:grpc::internal::CallbackBidiHandler\n"
         "thread:grpc_core::Thread::Thread\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_graphcycles_internal.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_str_format_internal.so\n"
         "called_from_lib:libabsl_strerror.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libabsl_synchronization.so\n"
         "called_from_lib:libabsl_time.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libssl.so\n"
         "called_from_lib:libupb.so\n";
}

}  // extern "C"
