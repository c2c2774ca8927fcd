#include "cpu/handlers.h"

#include <algorithm>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/parallel.h"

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

ffi::Error forward(ffi::ThreadPool pool, int64_t version, bool heads_first, bool is_causal,
                   Buffer query, Buffer key, Buffer value, Buffer scale, Buffer query_offset,
                   Result out, Result stats) {
  return report_failure([&] {
    check_version(version);
    const Operands operands(query, key, value, heads_first);
    const ForwardCall call{operands.inputs(scale, query_offset, is_causal),
                           operands.like_out("out", *out), operands.stats(*stats)};
    run(best_kernels().forward, call, pool);
  });
}

ffi::Error backward(ffi::ThreadPool pool, int64_t version, bool heads_first, bool is_causal,
                    Buffer query, Buffer key, Buffer value, Buffer scale, Buffer query_offset,
                    bool raw_dq, Buffer out, Buffer stats, Buffer d_out, Buffer d_lse, Result dq,
                    Result dk, Result dv) {
  return report_failure([&] {
    check_version(version);
    const Operands operands(query, key, value, heads_first);
    const BackwardCall call{operands.inputs(scale, query_offset, is_causal),
                            operands.like_out("out", out),
                            operands.stats(stats),
                            operands.like_out("d_out", d_out),
                            operands.d_lse(d_lse),
                            operands.like_query("dq", *dq, /*is_real=*/raw_dq),
                            operands.like_key("dk", *dk),
                            operands.like_value("dv", *dv),
                            raw_dq};
    run(best_kernels().backward, call, pool);
  });
}

auto bind_inputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<int64_t>("version")
      .Attr<bool>("heads_first")
      .Attr<bool>("is_causal")
      .Arg<Buffer>()   // query
      .Arg<Buffer>()   // key
      .Arg<Buffer>()   // value
      .Arg<Buffer>()   // scale
      .Arg<Buffer>();  // query_offset
}

auto bind_forward() {
  return bind_inputs()
      .Ret<Buffer>()   // out
      .Ret<Buffer>();  // stats
}

auto bind_backward() {
  return bind_inputs()
      .Attr<bool>("raw_dq")
      .Arg<Buffer>()   // out
      .Arg<Buffer>()   // stats
      .Arg<Buffer>()   // d_out
      .Arg<Buffer>()   // d_lse
      .Ret<Buffer>()   // dq
      .Ret<Buffer>()   // dk
      .Ret<Buffer>();  // dv
}

}  // namespace
}  // namespace jaxflash::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuForward, jaxflash::cpu::forward,
                              jaxflash::cpu::bind_forward());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuBackward, jaxflash::cpu::backward,
                              jaxflash::cpu::bind_backward());
