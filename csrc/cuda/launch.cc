// Runs a launch list: a small stack program that sizes and launches kernels in terms of the call's
// buffers. It knows nothing about attention, so stored programs outlive changes to the kernels.
#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda/driver.h"
#include "cuda/handlers.h"
#include "cuda/steps.h"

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

void RequireRoom(size_t offset, size_t bytes) {
  Require(offset <= Call::kParamBytes - bytes, "the parameters are too large");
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

// Turns a program into steps for one device. It launches nothing.
class Interpreter {
 public:
  Interpreter(CUstream stream, int device, const Buffers& buffers, std::vector<KernelImage> images)
      : stream_(stream), device_(device), buffers_(buffers), images_(std::move(images)) {}

  Steps Read(ffi::Span<const int64_t> program) {
    for (size_t at = 0; at < program.size(); ++at) {
      const Op op = static_cast<Op>(program[at]);
      if (op != Op::kConstant) {
        Execute(op);
        continue;
      }
      Require(++at < program.size(), "a constant is missing");
      Push(program[at]);
    }
    return std::move(steps_);
  }

  // The steps follow an address to which a number was added, but no other arithmetic on one.
  bool steps_suit_other_addresses() const { return !took_address_as_number_; }

 private:
  void Execute(Op op) {
    switch (op) {
      case Op::kDimension: {
        const size_t axis = Pop();
        const auto dimensions = buffers_[PopBuffer()].dimensions();
        Require(axis < dimensions.size(), "no such axis");
        return Push(dimensions[axis]);
      }
      case Op::kAddress:
        return stack_.push_back({0, PopBuffer()});
      case Op::kMultiprocessors:
        return Push(CountMultiprocessors(device_));
      case Op::kAdd:
        return Add();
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
        return ReadParam();
      case Op::kSetTensorMap:
        return ReadTensorMap();
      case Op::kFill:
        return ReadFill();
      case Op::kLaunch:
      case Op::kLaunchEarly:
        return ReadLaunch(op == Op::kLaunchEarly);
      default:
        Require(false, "an instruction is unknown");
    }
  }

  void Push(int64_t number) { stack_.push_back({number}); }

  Value PopValue() {
    Require(!stack_.empty(), "an operand is missing");
    const Value value = stack_.back();
    stack_.pop_back();
    return value;
  }

  int64_t AsNumber(Value value) {
    took_address_as_number_ |= value.is_address();
    return value.In(buffers_);
  }

  int64_t Pop() { return AsNumber(PopValue()); }

  size_t PopBuffer() {
    const size_t index = Pop();
    Require(index < buffers_.size(), "no such buffer");
    return index;
  }

  void Add() {
    Value right = PopValue(), left = PopValue();
    if (right.is_address()) std::swap(left, right);
    stack_.push_back({left.number + AsNumber(right), left.buffer});
  }

  template <class Function>
  void Combine(Function function) {
    const int64_t right = Pop(), left = Pop();
    Push(function(left, right));
  }

  void ReadParam() {
    const size_t offset = Pop(), bytes = Pop();
    const Value value = PopValue();
    Require(bytes <= sizeof value.number, "a parameter is too wide");
    RequireRoom(offset, bytes);
    if (value.is_address()) return steps_.push_back(SetAddress{offset, bytes, value});
    auto* run = steps_.empty() ? nullptr : std::get_if<SetNumbers>(&steps_.back());
    if (!run || run->offset + run->bytes.size() != offset) {
      run = &std::get<SetNumbers>(steps_.emplace_back(SetNumbers{offset, {}}));
    }
    run->bytes.append(reinterpret_cast<const char*>(&value.number), bytes);
  }

  void ReadTensorMap() {
    const size_t offset = Pop();
    TensorMapLayout layout{};
    layout.promotion = static_cast<CUtensorMapL2promotion>(Pop());
    layout.swizzle = static_cast<CUtensorMapSwizzle>(Pop());
    layout.element = static_cast<CUtensorMapDataType>(Pop());
    const Value address = PopValue();
    layout.address = reinterpret_cast<void*>(address.In(buffers_));
    layout.rank = Pop();
    Require(layout.rank <= TensorMapLayout::kMaxRank, "a tensor map has too many axes");
    for (size_t axis = 0; axis < layout.rank; ++axis) {
      layout.box[axis] = Pop();
      layout.byte_strides[axis] = Pop();
      layout.extents[axis] = Pop();
    }
    RequireRoom(offset, sizeof(CUtensorMap));
    steps_.push_back(SetTensorMap{EncodeTensorMap(layout), offset, address});
  }

  void ReadFill() {
    const int64_t bytes = Pop(), value = Pop();
    const Value address = PopValue();
    if (bytes > 0) steps_.push_back(FillBuffer{address, uint8_t(value), size_t(bytes)});
  }

  void ReadLaunch(bool early) {
    const int64_t threads = Pop(), blocks = Pop();
    const size_t index = Pop();
    Require(index < images_.size(), "no such kernel");
    Require(blocks <= INT32_MAX, "the grid is too large");
    const KernelImage& image = images_[index];
    steps_.push_back(LaunchKernel{LoadKernel(stream_, device_, image), unsigned(blocks),
                                  unsigned(threads), image.shared_bytes, early});
  }

  CUstream stream_;
  int device_;
  Buffers buffers_;
  std::vector<KernelImage> images_;
  std::vector<Value> stack_;
  Steps steps_;
  bool took_address_as_number_ = false;
};

// XLA keeps one for each custom call of an executable, whose sizes never change, and shares it
// among devices and threads.
class CallSite {
 public:
  static inline ffi::TypeId id = XLA_FFI_UNKNOWN_TYPE_ID;

  // Null in an executable that a release without this state serialised, which XLA restores with
  // none. Such a call reads its launch list every time.
  static CallSite* Of(const ffi::Context& context) {
    const auto site = context.get<ffi::State<CallSite>>();
    return site.has_value() ? *site : nullptr;
  }

  const Steps* Find(int device) {
    std::lock_guard lock(mutex_);
    const auto found = steps_.find(device);
    return found == steps_.end() ? nullptr : &found->second;
  }

  // Of threads that race, the first wins, since others may be running its steps.
  void Keep(int device, Steps steps) {
    std::lock_guard lock(mutex_);
    steps_.try_emplace(device, std::move(steps));
  }

 private:
  std::mutex mutex_;
  std::map<int, Steps> steps_;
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

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate() { return std::make_unique<CallSite>(); }

// XLA calls this before every execution.
ffi::Error Load(ffi::Context context, CUstream stream, int32_t device, ffi::RemainingArgs,
                ffi::RemainingRets, int64_t version, std::string_view kernels,
                ffi::Span<const int64_t>) {
  return Guarded([&] {
    CallSite* site = CallSite::Of(context);
    if (site && site->Find(device)) return;
    for (const KernelImage& image : ReadKernels(version, kernels))
      LoadKernel(stream, device, image);
  });
}

// The first execution makes the steps, since only an execution is sure to have true addresses.
ffi::Error Run(ffi::Context context, CUstream stream, int32_t device, ffi::RemainingArgs args,
               ffi::RemainingRets results, int64_t version, std::string_view kernels,
               ffi::Span<const int64_t> program) {
  return Guarded([&] {
    const Buffers buffers{args, results};
    CallSite* site = CallSite::Of(context);
    if (const Steps* steps = site ? site->Find(device) : nullptr) {
      return RunSteps(*steps, stream, buffers);
    }
    Interpreter interpreter(stream, device, buffers, ReadKernels(version, kernels));
    Steps steps = interpreter.Read(program);
    RunSteps(steps, stream, buffers);
    if (site && interpreter.steps_suit_other_addresses()) site->Keep(device, std::move(steps));
  });
}

template <ffi::ExecutionStage kStage>
auto Signature() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::Context>()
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

XLA_FFI_TypeId* JaxflashCudaStateId() { return &jaxflash::cuda::CallSite::id; }

const XLA_FFI_TypeInfo* JaxflashCudaStateInfo() {
  static constexpr ffi::TypeInfo kInfo = ffi::MakeTypeInfo<jaxflash::cuda::CallSite>();
  return &kInfo;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCudaInstantiate, jaxflash::cuda::Instantiate,
                              ffi::Ffi::BindInstantiate(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCudaLoad, jaxflash::cuda::Load,
                              jaxflash::cuda::Signature<ffi::ExecutionStage::kInitialize>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCudaLaunch, jaxflash::cuda::Run,
                              jaxflash::cuda::Signature<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
