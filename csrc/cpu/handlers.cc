#include "cpu/handlers.h"

#include <algorithm>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "cpu/expect.h"
#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/parallel.h"
#include "cpu/sides.h"

namespace jaxflash::cpu {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

constexpr int64_t kVersion = 1;

void check_version(int64_t version) {
  if (version == kVersion) return;
  throw std::invalid_argument(
      "this program uses version " + std::to_string(version) +
      " of the CPU call, but the installed jaxflash runs version " + std::to_string(kVersion) +
      ". Install the release that exported the program, or export it again.");
}

template <class Action>
ffi::Error report_failure(const Action& action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxflash: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxflash: out of memory for CPU work space."};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxflash: ") + error.what());
  }
}

template <class Call, class Schedule>
void run(void (*kernel)(const Call&, const Schedule&, TaskQueue&), const Call& call,
         ffi::ThreadPool& pool) {
  const Schedule schedule(call.inputs, std::max<int>(pool.num_threads(), 1));
  TaskQueue queue(schedule.workload());
  run_in_parallel(pool, schedule.workload().threads, [&] { kernel(call, schedule, queue); });
}

// The operands that both calls end with, and the attributes that they share.
class Common {
 public:
  Common(ffi::RemainingArgs arguments, ffi::Dictionary attributes)
      : arguments_(arguments), attributes_(attributes) {
    check_version(attribute<int64_t>("version"));
  }

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) refuse("the attribute `", name, "` is missing or of the wrong type.");
    return *value;
  }

  Operands operands() const {
    return {buffer(0), buffer(1), buffer(2), attribute<bool>("heads_first")};
  }

  Inputs inputs() const {
    SideBuffers sides{buffer(3), buffer(4), buffer(5), buffer(6), buffer(7), buffer(8), {}};
    for (size_t index = 9; index < arguments_.size(); ++index)
      sides.patterns.push_back(buffer(index));
    const SideAttributes options{
        attribute<ffi::Span<const int32_t>>("pattern"), attribute<double>("soft_cap"),
        attribute<uint32_t>("dropout_threshold"), attribute<double>("dropout_gain")};
    Inputs inputs = operands().inputs(attribute<int64_t>("sequences"));
    inputs.sides = check_sides(inputs.shape, inputs.query.dtype, sides, options);
    return inputs;
  }

 private:
  Buffer buffer(size_t index) const {
    const auto value = arguments_.get<Buffer>(index);
    if (!value.has_value()) refuse("the call has too few operands.");
    return *value;
  }

  ffi::RemainingArgs arguments_;
  ffi::Dictionary attributes_;
};

ffi::Error forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::Dictionary attributes,
                   Result out, Result stats) {
  return report_failure([&] {
    const Common common(arguments, attributes);
    const Operands operands = common.operands();
    const ForwardCall call{common.inputs(), operands.like_out("out", *out), operands.stats(*stats)};
    run(best_kernels().forward, call, pool);
  });
}

ffi::Error backward(ffi::ThreadPool pool, Buffer out, Buffer stats, Buffer d_out, Buffer d_lse,
                    ffi::RemainingArgs arguments, ffi::Dictionary attributes, Result dq, Result dk,
                    Result dv, Result d_bias, Result d_slopes) {
  return report_failure([&] {
    const Common common(arguments, attributes);
    const Operands operands = common.operands();
    const Inputs inputs = common.inputs();
    const bool raw_dq = common.attribute<bool>("raw_dq");
    const BackwardCall call{inputs,
                            operands.like_out("out", out),
                            operands.stats(stats),
                            operands.like_out("d_out", d_out),
                            operands.per_row("d_lse", d_lse),
                            operands.like_query("dq", *dq, /*is_real=*/raw_dq),
                            operands.like_key("dk", *dk),
                            operands.like_value("dv", *dv),
                            check_bias_gradient(inputs, *d_bias),
                            operands.per_row("d_slopes", *d_slopes),
                            raw_dq};
    run(best_kernels().backward, call, pool);
    if (call.d_bias.data) run(best_kernels().bias_gradient, call, pool);
  });
}

auto bind_forward() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .Attrs()
      .Ret<Buffer>()   // out
      .Ret<Buffer>();  // stats
}

auto bind_backward() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Buffer>()  // out
      .Arg<Buffer>()  // stats
      .Arg<Buffer>()  // d_out
      .Arg<Buffer>()  // d_lse
      .RemainingArgs()
      .Attrs()
      .Ret<Buffer>()   // dq
      .Ret<Buffer>()   // dk
      .Ret<Buffer>()   // dv
      .Ret<Buffer>()   // d_bias
      .Ret<Buffer>();  // d_slopes
}

}  // namespace
}  // namespace jaxflash::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuForward, jaxflash::cpu::forward,
                              jaxflash::cpu::bind_forward());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuBackward, jaxflash::cpu::backward,
                              jaxflash::cpu::bind_backward());
