// Runs a launch list: a small stack program that sizes and launches kernels in terms of the call's
// buffers. It knows nothing about attention, so stored programs outlive changes to the kernels.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/driver.h"
#include "cuda/handlers.h"

namespace ffi = xla::ffi;

namespace jaxflash::cuda {
namespace {

constexpr int64_t kVersion = 1;

// Stored programs hold these numbers: add to them, never change them. Operands are listed in the
// order in which they were pushed.
enum class Op : int64_t {
  kConstant = 0,         // pushes the next word of the program
  kDimension = 1,        // buffer, axis -> size; results are numbered after the arguments
  kAddress = 2,          // buffer -> address
  kMultiprocessors = 3,  // -> count
  kAdd = 4,
  kMultiply = 5,
  kDivide = 6,
  kMinimum = 7,
  kLess = 8,
  kSetParam = 9,       // value, bytes, offset
  kSetTensorMap = 10,  // (extent, byte stride, box) from the outermost axis inwards, rank,
                       // address, element type, swizzle, L2 promotion, offset
  kFill = 11,          // address, byte value, bytes
  kLaunch = 12,        // kernel, blocks, threads
  kLaunchEarly = 13,   // the same, for a kernel that waits for the one before it itself
};

void Require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("damaged launch list: ") + what);
}

// `kernels` is a run of records: digest, name, architecture, shared bytes and cubin size, each as
// text that ends in a newline, and then the cubin.
std::vector<KernelImage> ReadKernels(int64_t version, std::string_view kernels) {
  if (version != kVersion) {
    throw std::runtime_error("this program has a launch list of version " +
                             std::to_string(version) + ", and this release reads version " +
                             std::to_string(kVersion) + "; upgrade jaxflash");
  }
  auto take = [&](size_t size) {
    Require(size <= kernels.size(), "a kernel is cut short");
    const std::string_view taken = kernels.substr(0, size);
    kernels.remove_prefix(size);
    return taken;
  };
  auto line = [&] {
    const std::string_view text = take(kernels.find('\n'));
    take(1);
    return text;
  };
  std::vector<KernelImage> images;
  while (!kernels.empty()) {
    KernelImage& image = images.emplace_back();
    image.digest = line();
    image.name = line();
    image.architecture = line();
    image.shared_bytes = std::stoi(std::string(line()));
    image.cubin = take(std::stoull(std::string(line())));
  }
  return images;
}

class Interpreter {
 public:
  Interpreter(CUstream stream, int device, ffi::RemainingArgs args, ffi::RemainingRets results,
              std::vector<KernelImage> images)
      : stream_(stream),
        device_(device),
        args_(args),
        results_(results),
        images_(std::move(images)) {}

  void Run(ffi::Span<const int64_t> program) {
    for (size_t at = 0; at < program.size(); ++at) {
      const Op op = static_cast<Op>(program[at]);
      if (op != Op::kConstant) {
        Execute(op);
        continue;
      }
      Require(++at < program.size(), "a constant is missing");
      stack_.push_back(program[at]);
    }
  }

 private:
  void Execute(Op op) {
    switch (op) {
      case Op::kDimension: {
        const size_t axis = Pop();
        const auto dimensions = PopBuffer().dimensions();
        Require(axis < dimensions.size(), "no such axis");
        return stack_.push_back(dimensions[axis]);
      }
      case Op::kAddress:
        return stack_.push_back(reinterpret_cast<int64_t>(PopBuffer().untyped_data()));
      case Op::kMultiprocessors:
        return stack_.push_back(CountMultiprocessors(device_));
      case Op::kAdd:
        return Combine([](int64_t a, int64_t b) { return a + b; });
      case Op::kMultiply:
        return Combine([](int64_t a, int64_t b) { return a * b; });
      case Op::kDivide:
        return Combine([](int64_t a, int64_t b) {
          Require(b > 0, "a divisor is not positive");
          return a / b;
        });
      case Op::kMinimum:
        return Combine([](int64_t a, int64_t b) { return std::min(a, b); });
      case Op::kLess:
        return Combine([](int64_t a, int64_t b) { return a < b; });
      case Op::kSetParam:
        return SetParam();
      case Op::kSetTensorMap:
        return SetTensorMap();
      case Op::kFill:
        return FillBuffer();
      case Op::kLaunch:
      case Op::kLaunchEarly:
        return LaunchKernel(op == Op::kLaunchEarly);
      default:
        Require(false, "an instruction is unknown");
    }
  }

  int64_t Pop() {
    Require(!stack_.empty(), "an operand is missing");
    const int64_t value = stack_.back();
    stack_.pop_back();
    return value;
  }

  ffi::AnyBuffer PopBuffer() {
    const size_t index = Pop();
    Require(index < args_.size() + results_.size(), "no such buffer");
    return index < args_.size() ? *args_.get<ffi::AnyBuffer>(index)
                                : **results_.get<ffi::AnyBuffer>(index - args_.size());
  }

  template <class Function>
  void Combine(Function function) {
    const int64_t right = Pop(), left = Pop();
    stack_.push_back(function(left, right));
  }

  void Write(size_t offset, const void* data, size_t bytes) {
    Require(offset <= sizeof params_ - bytes, "the parameters are too large");
    std::memcpy(params_ + offset, data, bytes);
  }

  void SetParam() {
    const size_t offset = Pop(), bytes = Pop();
    const int64_t value = Pop();
    Require(bytes <= sizeof value, "a parameter is too wide");
    Write(offset, &value, bytes);
  }

  void SetTensorMap() {
    const size_t offset = Pop();
    TensorMapLayout layout{};
    layout.promotion = static_cast<CUtensorMapL2promotion>(Pop());
    layout.swizzle = static_cast<CUtensorMapSwizzle>(Pop());
    layout.element = static_cast<CUtensorMapDataType>(Pop());
    layout.address = reinterpret_cast<void*>(Pop());
    layout.rank = Pop();
    Require(layout.rank <= TensorMapLayout::kMaxRank, "a tensor map has too many axes");
    for (size_t axis = 0; axis < layout.rank; ++axis) {
      layout.box[axis] = Pop();
      layout.byte_strides[axis] = Pop();
      layout.extents[axis] = Pop();
    }
    const CUtensorMap map = EncodeTensorMap(layout);
    Write(offset, &map, sizeof map);
  }

  void FillBuffer() {
    const int64_t bytes = Pop(), value = Pop(), address = Pop();
    if (bytes > 0) Fill(stream_, address, value, bytes);
  }

  void LaunchKernel(bool early) {
    const int64_t threads = Pop(), blocks = Pop();
    const size_t index = Pop();
    Require(index < images_.size(), "no such kernel");
    Require(blocks <= INT32_MAX, "the grid is too large");
    const KernelImage& image = images_[index];
    Launch(stream_, LoadKernel(stream_, device_, image), blocks, threads, image.shared_bytes,
           params_, early);
  }

  CUstream stream_;
  int device_;
  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::vector<KernelImage> images_;
  std::vector<int64_t> stack_;
  alignas(64) char params_[4096] = {};  // each kernel takes one struct
};

template <class Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxflash: ") + error.what());
  }
}

ffi::Error Load(CUstream stream, int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                int64_t version, std::string_view kernels, ffi::Span<const int64_t>) {
  return Guarded([&] {
    for (const KernelImage& image : ReadKernels(version, kernels))
      LoadKernel(stream, device, image);
  });
}

ffi::Error Run(CUstream stream, int32_t device, ffi::RemainingArgs args, ffi::RemainingRets results,
               int64_t version, std::string_view kernels, ffi::Span<const int64_t> program) {
  return Guarded([&] {
    Interpreter(stream, device, args, results, ReadKernels(version, kernels)).Run(program);
  });
}

template <ffi::ExecutionStage kStage>
auto Signature() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<int64_t>("version")
      .template Attr<std::string_view>("kernels")
      .template Attr<ffi::Span<const int64_t>>("program");
}

}  // namespace
}  // namespace jaxflash::cuda

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCudaLoad, jaxflash::cuda::Load,
                              jaxflash::cuda::Signature<ffi::ExecutionStage::kInitialize>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCudaLaunch, jaxflash::cuda::Run,
                              jaxflash::cuda::Signature<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
