#include "cpu/handlers.h"

#include <algorithm>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/buffers.h"
#include "cpu/expect.h"
#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/parallel.h"
#include "cpu/sides.h"
#include "cpu/tangents.h"

namespace jaxflash::cpu {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int32_t>;

constexpr int64_t kVersion = 1;

void check_version(int64_t version) {
  if (version == kVersion) return;
  refuse("this program uses version ", version,
         " of the CPU call, but the installed jaxflash runs version ", kVersion,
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

template <class Call, class Schedule, class Work>
void run(void (*kernel)(const Call&, const Schedule&, TaskQueue&), const Call& call,
         const Work& work, ffi::ThreadPool& pool) {
  const Schedule schedule(work, std::max<int>(pool.num_threads(), 1));
  TaskQueue queue(schedule.workload());
  run_in_parallel(pool, schedule.workload().threads, [&] { kernel(call, schedule, queue); });
}

class Attributes {
 public:
  explicit Attributes(ffi::Dictionary values) : values_(values) {
    unknown_.reserve(values.size());
    for (std::string_view name : values) unknown_.push_back(name);
    check_version(get<int64_t>("version"));
  }

  template <class T>
  T get(std::string_view name) const {
    const auto value = values_.get<T>(name);
    if (!value.has_value()) refuse("the attribute `", name, "` is missing or of the wrong type.");
    unknown_.erase(std::remove(unknown_.begin(), unknown_.end(), name), unknown_.end());
    return *value;
  }

  // For an attribute that a program leaves out when its option is off, or newer than the program.
  template <class T>
  T get_or(std::string_view name, T off) const {
    return values_.contains(name) ? get<T>(name) : off;
  }

  Numbers<double> numbers() const {
    Numbers<double> all;
    all.for_each([&](std::string_view name, auto& number) { number = get_or(name, number); });
    return all;
  }

  void check_all_known() const {
    if (!unknown_.empty()) refuse_unknown("the call has the unknown attribute `", unknown_[0], "`");
  }

 private:
  ffi::Dictionary values_;
  mutable std::vector<std::string_view> unknown_;  // those that nothing has asked for yet
};

ffi::AnyBuffer buffer_of(ffi::AnyBuffer argument) { return argument; }
ffi::AnyBuffer buffer_of(ffi::Result<ffi::AnyBuffer> result) { return *result; }

template <class List>
Buffers read_buffers(List list, std::string_view names, Integers divided_axes) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t index = 0; index < list.size(); ++index) {
    const auto buffer = list.template get<ffi::AnyBuffer>(index);
    if (!buffer.has_value()) refuse("the call takes and gives only arrays.");
    buffers.push_back(buffer_of(*buffer));
  }
  return {buffers, names, divided_axes};
}

// What both calls have, checked.
struct Common {
  Common(ffi::RemainingArgs given, ffi::RemainingRets wanted, ffi::Dictionary values)
      : attributes(values),
        arguments(read_buffers(given, attributes.get<std::string_view>("argument_names"),
                               attributes.get<Integers>("argument_axes"))),
        results(read_buffers(wanted, attributes.get<std::string_view>("result_names"),
                             attributes.get<Integers>("result_axes"))),
        operands(arguments, attributes.get<bool>("heads_first"),
                 attributes.get_or<int64_t>("value_dim", 0),
                 attributes.get_or<int64_t>("fused_kv_heads", 0)),
        inputs(operands.inputs(attributes.get<int64_t>("sequences"),
                               attributes.get_or<int64_t>("page_size", 0))) {
    const SideAttributes options{attributes.get<Integers>("pattern"), attributes.numbers()};
    inputs.sides = check_sides(inputs, operands.batch_shape(), arguments, options);
  }

  Attributes attributes;
  Buffers arguments, results;
  Operands operands;
  Inputs inputs;
};

// A handler knows what it has asked for, so this follows its last look-up.
void check_all_known(const Attributes& attributes, const Buffers& arguments,
                     const Buffers& results) {
  attributes.check_all_known();
  arguments.check_all_known();
  results.check_all_known();
}

uint16_t* check_remainder(const Buffers& buffers) {
  const std::optional<Array> remainder = buffers.find("remainder");
  if (!remainder) return nullptr;
  const Array out = buffers.get("out");
  if (out.type == ffi::DataType::F64) refuse("a float64 `out` has no `remainder`.");
  expect(*remainder, ffi::DataType::U16, out.shape, {});
  return static_cast<uint16_t*>(remainder->data);
}

void check_has_derivatives(const Inputs& inputs, const Operands& operands) {
  const bool has_8_bits = inputs.key.dtype == Dtype::kFloat8 || inputs.key.dtype == Dtype::kInt8;
  if (inputs.shape.page_size || has_8_bits || operands.is_value_in_key() ||
      inputs.sides.scale.heads != 1 || inputs.sides.value_scale.data) {
    refuse("derivatives take no pages, 8 bits, values within the keys or scales for each head.");
  }
}

bool is_tangent(const Common& common) {
  if (!common.attributes.get_or("tangent", false)) return false;
  if (common.attributes.get_or<int64_t>("fused_kv_heads", 0))
    refuse("a call with `fused_kv_heads` has no `tangent`.");
  return true;
}

void run_tangent(const Common& common, ffi::ThreadPool& pool) {
  const auto& [attributes, arguments, results, operands, inputs] = common;
  check_has_derivatives(inputs, operands);
  const TangentCall call{{inputs, operands.like_out(arguments.get("out")),
                          operands.stats(arguments.get("stats")), check_remainder(arguments)},
                         tangents_of(inputs, arguments),
                         operands.like_out(results.get("out")),
                         operands.stats(results.get("stats"))};
  check_all_known(attributes, arguments, results);
  results.zero_spare_copies();
  run(best_kernels().tangent, call, call.inputs, pool);
}

ffi::Error forward(ffi::ThreadPool pool, ffi::RemainingArgs given, ffi::RemainingRets wanted,
                   ffi::Dictionary values) {
  return report_failure([&] {
    const Common common(given, wanted, values);
    if (is_tangent(common)) return run_tangent(common, pool);
    const auto& [attributes, arguments, results, operands, inputs] = common;
    const ForwardCall call{inputs, operands.like_out(results.get("out")),
                           operands.stats(results.get("stats")), check_remainder(results),
                           operands.per_row(results.find("peaks"))};
    check_all_known(attributes, arguments, results);
    results.zero_spare_copies();
    run(best_kernels().forward, call, call.inputs, pool);
  });
}

void add_tangents(const Common& common, BackwardCall& call) {
  if (call.d_slopes.data) refuse("`d_slopes` has no `tangent`.");
  call.tangents = tangents_of(call.inputs, common.arguments);
  call.tangents.stats = tangent_of(call.stats, common.arguments, "stats");
  call.tangents.d_out = tangent_of(call.d_out, common.arguments, "d_out");
  call.tangents.d_lse = tangent_of(call.d_lse, common.arguments, "d_lse");
  call.delta_tangents = common.operands.per_row(common.results.get("scratch"));
}

ffi::Error backward(ffi::ThreadPool pool, ffi::RemainingArgs given, ffi::RemainingRets wanted,
                    ffi::Dictionary values) {
  return report_failure([&] {
    const Common common(given, wanted, values);
    const auto& [attributes, arguments, results, operands, inputs] = common;
    check_has_derivatives(inputs, operands);
    const bool raw_dq = attributes.get<bool>("raw_dq");
    const auto [dq, dk, dv] = operands.gradients(results, raw_dq);
    BackwardCall call{
        inputs,
        operands.like_out(arguments.get("out")),
        operands.stats(arguments.get("stats")),
        operands.like_out(arguments.get("d_out")),
        operands.per_row(arguments.find("d_lse")),
        dq,
        dk,
        dv,
        check_bias_gradient(inputs, operands.batch_shape(), arguments, results.find("d_bias")),
        operands.per_row(results.find("d_slopes")),
        raw_dq,
        check_remainder(arguments)};
    const bool moves = is_tangent(common);
    if (moves) add_tangents(common, call);
    check_all_known(attributes, arguments, results);
    results.zero_spare_copies();
    const Kernels& kernels = best_kernels();
    if (moves) run(kernels.delta_tangents, call, call.inputs, pool);
    run(moves ? kernels.backward_tangent : kernels.backward, call, call.inputs, pool);
    if (call.d_bias.data)
      run(moves ? kernels.bias_gradient_tangent : kernels.bias_gradient, call, call, pool);
  });
}

auto bind() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace jaxflash::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuForward, jaxflash::cpu::forward, jaxflash::cpu::bind());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxflashCpuBackward, jaxflash::cpu::backward, jaxflash::cpu::bind());
