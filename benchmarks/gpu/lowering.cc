// Lets the CPU build of Paddle lower programs for a device whose kernels are empty.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "paddle/phi/backends/custom/fake_cpu_device.h"
#include "paddle/phi/backends/device_manager.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/pir/include/core/program.h"

// The executor's two passes: kernel selection, then in-place operators. No header declares it.
namespace paddle::framework {
std::unique_ptr<pir::Program> ApplyIrPass(pir::Program*, phi::Place, const std::set<std::string>&);
}

static const phi::CustomPlace kDevice(DEVICE_TYPE, 0);

// Registers the test device whose header ships with Paddle.
extern "C" void register_device() {
  auto interface = std::make_unique<C_DeviceInterface>();
  CustomRuntimeParams params{};
  params.size = sizeof(params);
  params.interface = interface.get();
  params.interface->size = sizeof(C_DeviceInterface);
  InitFakeCPUDevice(&params);
  phi::LoadCustomRuntimeLib(params, std::move(interface), "", nullptr);
}

// Returns the input or output count of the CPU's kernel `name`, or -1 if the CPU has none.
extern "C" int count_arguments(const char* name, bool outputs) {
  for (const auto& [key, kernel] : phi::KernelFactory::Instance().SelectKernelMap(name)) {
    if (key.backend() == phi::Backend::CPU) {
      const auto& arguments = kernel.args_def();
      return outputs ? arguments.output_defs().size() : arguments.input_defs().size();
    }
  }
  return -1;
}

// Registers an empty kernel. `inputs` and `outputs` have a letter for each argument's location:
// d (the device), h (the host), a (anywhere) or u (undefined).
extern "C" void register_kernel(const char* name, int dtype, const char* inputs,
                                const char* outputs) {
  using phi::Backend;
  const Backend device = phi::TransToPhiBackend(kDevice);
  const auto parse = [&](char letter) {
    return letter == 'd'   ? device
           : letter == 'h' ? Backend::CPU
           : letter == 'a' ? Backend::ALL_BACKEND
                           : Backend::UNDEFINED;
  };
  const auto layout = phi::DataLayout::ALL_LAYOUT;
  phi::Kernel kernel([](phi::KernelContext*) {}, &kernel);
  auto* arguments = kernel.mutable_args_def();
  for (char letter : std::string(inputs))
    arguments->AppendInput(parse(letter), layout, phi::DataType::UNDEFINED, typeid(int));
  for (char letter : std::string(outputs))
    arguments->AppendOutput(parse(letter), layout, phi::DataType::UNDEFINED, typeid(int));
  auto& variants = phi::KernelFactory::Instance().kernels()[name];
  for (Backend backend : {device, Backend::CUSTOM})
    variants[phi::KernelKey(backend, layout, static_cast<phi::DataType>(dtype))] = kernel;
}

// Returns the text of the lowered `program`, which is valid until the next call.
extern "C" const char* lower_program(pir::Program* program) {
  static std::string text;
  std::ostringstream stream;
  stream.precision(17);
  paddle::framework::ApplyIrPass(program, kDevice, {})->Print(stream);
  text = stream.str();
  return text.c_str();
}
