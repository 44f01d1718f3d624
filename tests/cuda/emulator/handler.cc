// Stands in on the CPU for XLA's launch of PTX. In place of the PTX it gets the path of a program
// built with device.cc. That runs in a process of its own, so that ASan need not be in Python's.
#include <spawn.h>
#include <sys/wait.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "tests/cuda/emulator/launch.h"
#include "xla/ffi/api/c_api.h"

namespace emulator {
namespace {

void* Attribute(const XLA_FFI_Attrs& attributes, const std::string& name, XLA_FFI_AttrType type) {
  for (int i = 0; i < attributes.size; ++i) {
    const XLA_FFI_ByteSpan* own = attributes.names[i];
    if (name.compare(0, name.npos, own->ptr, own->len) == 0 && attributes.types[i] == type) {
      return attributes.attrs[i];
    }
  }
  throw "no attribute " + name;
}

std::string Text(const XLA_FFI_Attrs& attributes, const char* name) {
  auto* span = static_cast<XLA_FFI_ByteSpan*>(Attribute(attributes, name, XLA_FFI_AttrType_STRING));
  return {span->ptr, span->len};
}

int32_t Integer(const XLA_FFI_Attrs& attributes, const std::string& name) {
  auto* scalar = static_cast<XLA_FFI_Scalar*>(Attribute(attributes, name, XLA_FFI_AttrType_SCALAR));
  if (scalar->dtype != XLA_FFI_DataType_S32) throw name + " is not an int32";
  return *static_cast<int32_t*>(scalar->value);
}

int64_t Bytes(const XLA_FFI_Buffer& buffer) {
  if (buffer.dtype != XLA_FFI_DataType_F32 && buffer.dtype != XLA_FFI_DataType_S32) {
    throw std::string("a buffer is neither float32 nor int32");
  }
  int64_t bytes = 4;
  for (int axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

struct TemporaryFile {
  FILE* const file = tmpfile();
  ~TemporaryFile() { fclose(file); }
};

void Execute(std::string program, FILE* data) {
  TemporaryFile log;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(data), 0);
  posix_spawn_file_actions_adddup2(&actions, fileno(log.file), 2);
  char *arguments[] = {program.data(), nullptr}, *environment[] = {nullptr};
  pid_t child;
  int status = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments, environment);
  posix_spawn_file_actions_destroy(&actions);
  if (status != 0) throw "could not start " + program;
  if (waitpid(child, &status, 0) == child && status == 0) return;
  char text[1000];
  rewind(log.file);
  throw std::string(text, fread(text, 1, sizeof text, log.file));
}

void Run(const XLA_FFI_CallFrame& frame) {
  if (Text(frame.attrs, "kernel_type") != "ptx") throw std::string("XLA launches only PTX");
  std::vector<XLA_FFI_Buffer*> buffers;
  for (int i = 0; i < frame.args.size; ++i) buffers.push_back((XLA_FFI_Buffer*)frame.args.args[i]);
  for (int i = 0; i < frame.rets.size; ++i) buffers.push_back((XLA_FFI_Buffer*)frame.rets.rets[i]);
  if (buffers.size() > kMostBuffers) throw std::string("too many buffers");

  Launch launch = {};
  for (int axis = 0; axis < 3; ++axis) {
    launch.grid[axis] = Integer(frame.attrs, std::string("grid_") + "xyz"[axis]);
    launch.block[axis] = Integer(frame.attrs, std::string("block_") + "xyz"[axis]);
  }
  launch.shared_bytes = Integer(frame.attrs, "shared_mem_bytes");
  launch.operands = frame.args.size, launch.buffers = buffers.size();
  Text(frame.attrs, "name").copy(launch.name, sizeof launch.name - 1);
  for (int i = 0; i < launch.buffers; ++i) launch.bytes[i] = Bytes(*buffers[i]);

  TemporaryFile data;
  fwrite(&launch, sizeof launch, 1, data.file);
  for (int i = 0; i < launch.operands; ++i) fwrite(buffers[i]->data, launch.bytes[i], 1, data.file);
  fflush(data.file);
  Execute(Text(frame.attrs, "kernel_data"), data.file);
  rewind(data.file);
  for (int i = launch.operands; i < launch.buffers; ++i) {
    if (fread(buffers[i]->data, launch.bytes[i], 1, data.file) != 1) throw std::string("no result");
  }
}

}  // namespace
}  // namespace emulator

// XLA's C interface compiles in a tenth of the time of its C++ one.
extern "C" XLA_FFI_Error* EmulateLaunch(XLA_FFI_CallFrame* frame) {
  if (auto* extension = frame->extension_start;
      extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    emulator::Run(*frame);
    return nullptr;
  } catch (const std::string& fault) {
    const std::string message = "The emulator stopped: " + fault;
    XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                       message.c_str(), XLA_FFI_Error_Code_INTERNAL};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}
