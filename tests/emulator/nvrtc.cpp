// Stands in for NVRTC. It compiles kernels with g++, against the headers in include/ where there is
// one of the name, and returns a shared library in place of a cubin.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace fs = std::filesystem;

namespace
{

enum Result { SUCCESS = 0, ERROR_COMPILATION = 6 };

struct Program {
    std::string source, log, image;
    std::map<std::string, std::string> headers;
};

const char FLAGS[] =
    "-std=c++17 -O1 -w -Wno-psabi  -shared -fPIC -pipe -fvisibility=hidden -fno-strict-aliasing "
    "-fno-exceptions -fno-math-errno -fsanitize=kernel-address,alignment "
    "-fsanitize-undefined-trap-on-error --param asan-stack=0 --param asan-globals=0 "
    "--param asan-instrumentation-with-call-threshold=0 -nostdlib -Wl,-z,defs "
    "-D__CUDACC__ -D__CUDACC_RTC__";

const char PTX[] = "// The emulator has no PTX.\n";

std::string quote(const std::string &word)
{
    std::string text = "'";
    for (const char c : word)
        text += c == '\'' ? "'\\''" : std::string(1, c);
    return text + "'";
}

std::string read_file(const fs::path &path)
{
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

// The parenthesised arguments of an attribute in a kernel's heading, or "()".
std::string attribute(const std::string &heading, const char *name)
{
    const size_t at = heading.find(name);
    if (at == std::string::npos)
        return "()";
    const size_t open = heading.find('(', at);
    return heading.substr(open, heading.find(')', open) + 1 - open);
}

// A kernel's name is the word before the first parenthesis that is not an attribute's.
std::string exports(const std::string &source)
{
    std::string text;
    for (size_t at = 0; (at = source.find("__global__", at)) != std::string::npos; at++) {
        size_t open = source.find('(', at);
        while (source.compare(open - 2, 2, "__") == 0)
            open = source.find('(', open + 1);
        const std::string heading = source.substr(at, open - at);
        text += "\nEXPORT_KERNEL(" + heading.substr(heading.find_last_of(" \n") + 1) + ", " +
                attribute(heading, "__launch_bounds__") + ")";
    }
    return text;
}

std::string translate(const std::string &option)
{
    for (const char *prefix : {"=sm_", "=compute_"})
        if (const size_t at = option.find(prefix); at != std::string::npos)
            return "-D__CUDA_ARCH__=" +
                   std::to_string(10 * std::atoi(&option[at + std::strlen(prefix)])) +
                   (option.back() == 'a' ? " -D__CUDA_ARCH_FEAT_SM90_ALL" : "");
    return option.rfind("-D", 0) == 0 ? quote(option) : "";
}

fs::path own_path()
{
    Dl_info info;
    dladdr(FLAGS, &info);
    return fs::canonical(info.dli_fname);
}

bool compile(Program &p, const fs::path &folder, const std::string &options)
{
    const fs::path library = own_path();
    for (const auto &[name, text] : p.headers) {
        fs::create_directories((folder / name).parent_path());
        std::ofstream(folder / name) << text;
    }
    fs::copy(library.parent_path() / "include", folder,
             fs::copy_options::overwrite_existing | fs::copy_options::recursive);
    std::ofstream(folder / "kernels.cpp") << p.source << exports(p.source) << '\n';

    const char *extra = std::getenv("INGOT_EMULATOR_FLAGS");
    const std::string command = "cd " + quote(folder) + " && g++ " + FLAGS + options + " " +
                                (extra ? extra : "") +
                                " -I. -include builtins.h kernels.cpp -o kernels.so " +
                                quote(library) + " -lm -lc -lgcc 2>log";
    const bool compiled = std::system(command.c_str()) == 0;
    p.log = read_file(folder / "log");
    p.image = read_file(folder / "kernels.so");
    return compiled;
}

template <class T>
Result give(T *to, T value)
{
    *to = value;
    return SUCCESS;
}

Result copy_out(char *to, const char *from, size_t bytes)
{
    std::copy_n(from, bytes, to);
    return SUCCESS;
}

} // namespace

extern "C" {

Result nvrtcVersion(int *major, int *minor)
{
    *major = 13;
    return give(minor, 0);
}

const char *nvrtcGetErrorString(Result result)
{
    return result == SUCCESS ? "NVRTC_SUCCESS" : "NVRTC_ERROR_COMPILATION";
}

Result nvrtcCreateProgram(Program **program, const char *source, const char *, int header_count,
                          const char *const *headers, const char *const *names)
{
    Program *p = new Program{source, {}, {}, {}};
    for (int i = 0; i < header_count; i++)
        p->headers[names[i]] = headers[i];
    return give(program, p);
}

Result nvrtcDestroyProgram(Program **program)
{
    delete *program;
    return give<Program *>(program, nullptr);
}

Result nvrtcCompileProgram(Program *p, int option_count, const char *const *options)
{
    std::string translated, folder = fs::temp_directory_path() / "ingot-emulator-XXXXXX";
    for (int i = 0; i < option_count; i++)
        translated += " " + translate(options[i]);
    if (!mkdtemp(folder.data())) {
        p->log = "cannot create " + folder;
        return ERROR_COMPILATION;
    }
    const bool compiled = compile(*p, folder, translated);
    fs::remove_all(folder);
    return compiled ? SUCCESS : ERROR_COMPILATION;
}

Result nvrtcGetProgramLogSize(Program *p, size_t *bytes)
{
    return give(bytes, p->log.size() + 1);
}
Result nvrtcGetProgramLog(Program *p, char *log)
{
    return copy_out(log, p->log.c_str(), p->log.size() + 1);
}
Result nvrtcGetCUBINSize(Program *p, size_t *bytes)
{
    return give(bytes, p->image.size());
}
Result nvrtcGetCUBIN(Program *p, char *cubin)
{
    return copy_out(cubin, p->image.data(), p->image.size());
}
Result nvrtcGetPTXSize(Program *, size_t *bytes)
{
    return give(bytes, sizeof PTX);
}
Result nvrtcGetPTX(Program *, char *ptx)
{
    return copy_out(ptx, PTX, sizeof PTX);
}

} // extern "C"
