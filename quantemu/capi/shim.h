// Starts Python inside a C or C++ program, and forwards calls to it. The generated entry points include this file,
// after defining PYTHON (the interpreter), LIBPYTHON, PACKAGE_ROOT and USER_SITE.
#include <Python.h>

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <new>
#include <type_traits>

namespace {

char failure[2048];  // why the library can't work, if it can't
PyObject* find_function;

void fail(const char* what, const char* why) {
    if (*failure) return;
    snprintf(failure, sizeof failure, "%s: %s. If quantemu or its Python has changed, run `quantemu cann-home` again",
             what, why);
    fprintf(stderr, "quantemu: error: %s\n", failure);
}

void fail_with_exception(const char* what) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject* text = PyObject_Str(value);
    const char* why = text ? PyUnicode_AsUTF8(text) : nullptr;
    fail(what, why ? why : "an unknown error");
    PyErr_Clear();
    Py_XDECREF(text), Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
}

// Python expects the default rounding and no traps, whatever the program has chosen.
struct DefaultFloats {
    fenv_t saved;
    DefaultFloats() { fegetenv(&saved), fesetenv(FE_DFL_ENV); }
    ~DefaultFloats() { fesetenv(&saved); }
};

struct Gil {
    PyGILState_STATE state = PyGILState_Ensure();
    ~Gil() { PyGILState_Release(state); }
};

// Python would drop a thread's state, and its error message, after each call. Make one while holding the GIL.
struct LastingThreadState {
    LastingThreadState() { PyGILState_Ensure(); }
    ~LastingThreadState() {
        if (!Py_IsInitialized()) return;
        Gil gil;
        PyGILState_Release(PyGILState_LOCKED);
    }
};

// Python must hear of a fork that the program makes. It knows of its own, which it makes while holding the GIL.
thread_local bool forking;
thread_local PyGILState_STATE before_fork;

template <void (*notify)()>
void after_fork() {
    if (forking) notify(), PyGILState_Release(before_fork);
}

void prepare_fork() {
    if ((forking = !PyGILState_Check())) before_fork = PyGILState_Ensure(), PyOS_BeforeFork();
}

// The program keeps its locale and signals, and variables such as PYTHONPATH have no say. Python is never finalized,
// since the program's static destructors may still free tensors.
bool start_python() {
    if (access(PYTHON, X_OK)) return fail("cannot start " PYTHON, strerror(errno)), false;
    dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL);  // extension modules need its symbols, even if we were loaded locally
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.isolated = 0;
    config.user_site_directory = USER_SITE;
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) return fail("cannot start " PYTHON, status.err_msg ? status.err_msg : "?"), false;

    struct sigaction interrupt;  // the first import of this module takes over Ctrl-C
    sigaction(SIGINT, nullptr, &interrupt);
    Py_XDECREF(PyImport_ImportModule("_signal"));
    sigaction(SIGINT, &interrupt, nullptr);

    PyObject *path = PySys_GetObject("path"), *root = PyUnicode_DecodeFSDefault(PACKAGE_ROOT);
    if (!PySequence_Contains(path, root)) PyList_Insert(path, 0, root);
    Py_DECREF(root);
    PyEval_SaveThread();
    pthread_atfork(prepare_fork, after_fork<PyOS_AfterFork_Parent>, after_fork<PyOS_AfterFork_Child>);
    return true;
}

// Callers release some results with delete[] and others with free.
void* new_words(size_t count) { return new (std::nothrow) int64_t[count]; }
void* malloc_words(size_t count) { return calloc(count, sizeof(uint64_t)); }

bool connect_once() {
    const bool is_embedded = !Py_IsInitialized();
    if (is_embedded && !start_python()) return false;
    Gil gil;
    if (PyObject* module = PyImport_ImportModule("quantemu.capi.library"))
        find_function = PyObject_CallMethod(module, "connect", "NNi", PyLong_FromVoidPtr((void*)new_words),
                                            PyLong_FromVoidPtr((void*)malloc_words), is_embedded);
    if (!find_function) fail_with_exception("cannot load quantemu in " PYTHON);
    return find_function;
}

bool is_connected() {
    static const bool connected = connect_once();
    return connected && Py_IsInitialized();
}

template <class T>
PyObject* to_python(T value) {
    if constexpr (std::is_same_v<T, const char*> || std::is_same_v<T, char*>)
        return value ? PyUnicode_DecodeUTF8(value, strlen(value), "replace") : Py_BuildValue("");
    else if constexpr (std::is_pointer_v<T>) return PyLong_FromVoidPtr((void*)value);
    else if constexpr (std::is_same_v<T, bool>) return PyBool_FromLong(value);
    else if constexpr (std::is_floating_point_v<T>) return PyFloat_FromDouble(value);
    else if constexpr (std::is_unsigned_v<T>) return PyLong_FromUnsignedLongLong(value);
    else return PyLong_FromLongLong(value);
}

struct EntryPoint {
    const char *name, *declaration;
    PyObject* function;
};

// Steals the arguments, of which one may be null for lack of memory.
bool call(EntryPoint& entry, PyObject** arguments, size_t count, uintptr_t& result) {
    thread_local LastingThreadState lasting;
    bool is_whole = true;
    for (size_t i = 0; i < count; i++) is_whole &= arguments[i] != nullptr;
    if (is_whole && !entry.function)
        entry.function = PyObject_CallFunction(find_function, "ss", entry.name, entry.declaration);
    PyObject* value = nullptr;
    if (is_whole && entry.function) value = PyObject_Vectorcall(entry.function, arguments, count, nullptr);
    for (size_t i = 0; i < count; i++) Py_XDECREF(arguments[i]);
    if (!value) return fail_with_exception("cannot call quantemu"), false;
    result = PyLong_AsUnsignedLongLongMask(value);
    Py_DECREF(value);
    return true;
}

template <class Result, class... Arguments>
Result forward(EntryPoint& entry, Result on_failure, Arguments... arguments) {
    DefaultFloats floats;
    if (!is_connected()) return on_failure;
    Gil gil;
    PyObject* values[] = {to_python(arguments)..., nullptr};
    uintptr_t result;
    return call(entry, values, sizeof...(arguments), result) ? (Result)result : on_failure;
}

}  // namespace

// Programs call these two for each element, so they stay out of Python. As in CANN, there is no infinity or NaN:
// the highest exponent is read like any other, and is never written.
extern "C" float aclFloat16ToFloat(uint16_t value) {
    const int exponent = value >> 10 & 31, fraction = value & 1023;
    const float magnitude = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return value >> 15 ? -magnitude : magnitude;
}

extern "C" uint16_t aclFloatToFloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const int exponent = (bits >> 23 & 255) - 112;  // with float16's bias
    const int dropped = exponent > 0 ? 13 : exponent > -11 ? 14 - exponent : 25;
    const uint32_t significand = (bits & 0x7FFFFF) | 0x800000;
    const uint32_t rounded = (significand + (1u << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    const uint32_t code = rounded + (exponent > 0 ? (exponent - 1) << 10 : 0);
    return (bits >> 16 & 0x8000) | (code < 0x7BFF ? code : 0x7BFF);
}
