// Linked into every C++ program. It copies an uncaught exception to the error report.
#include <cxxabi.h>
#include <exception>
#include <iostream>
#include <typeinfo>

#include "start.c"

namespace {

std::terminate_handler default_handler;

const char *current_message() {
    try {
        throw;
    } catch (const std::exception &error) {
        return error.what();
    } catch (const char *text) {
        return text ? text : "";
    } catch (...) {
        return "";
    }
}

void report_and_terminate() {
    const std::type_info *type = abi::__cxa_current_exception_type();
    if (FILE *report = type ? fopen("/run/oncevm/job/error", "w") : nullptr) {
        const char *name = abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr);
        fprintf(report, "%s: %.16000s\n", name ? name : type->name(), current_message());
        fclose(report);
    }
    default_handler();
}

__attribute__((constructor(101))) void install_handler() {
    default_handler = std::set_terminate(report_and_terminate);
}

} // namespace
