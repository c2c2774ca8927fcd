#include "cpu/sides.h"

#include "cpu/expect.h"
#include "kernels/pattern.h"

namespace jaxflash::cpu {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

constexpr int kAnySize = 0;
constexpr size_t kNodeFields = 3;
constexpr size_t kMaxPatternOperands = 64;  // which bounds the depth of recursion

Side check_side(const Shape& shape, std::string_view name, AnyBuffer buffer, DataType type,
                int rows = 1, int cols = 1) {
  expect_four_axes(name, buffer);
  const auto sizes = buffer.dimensions();
  const int entries = sizes[0], heads = sizes[1] == 1 ? 1 : shape.heads();
  if (rows == kAnySize) rows = sizes[2];
  if (cols == kAnySize) cols = sizes[3];
  expect(name, buffer, type, {entries, heads, rows, cols});
  if (shape.examples() % entries != 0) {
    refuse("`", name, "` has ", entries, " entries, which does not divide the ", shape.examples(),
           " sequences of the call.");
  }
  return {buffer.untyped_data(), {shape.examples() / entries, 1, 1}, heads, rows, cols};
}

Side check_option(const Shape& shape, std::string_view name, AnyBuffer buffer, DataType type) {
  return is_absent(buffer) ? Side{} : check_side(shape, name, buffer, type);
}

Side check_bias(const Shape& shape, AnyBuffer buffer, DataType real) {
  if (is_absent(buffer)) return {};
  expect_four_axes("bias", buffer);
  const DataType own = buffer.element_type();
  const bool widens = real == DataType::F32 && (own == DataType::F16 || own == DataType::BF16);
  return check_side(shape, "bias", buffer, widens ? own : real,
                    buffer.dimensions()[2] == 1 ? 1 : shape.query_length,
                    buffer.dimensions()[3] == 1 ? 1 : shape.key_length);
}

// Sequences that lie end to end and fill the arrays write every result exactly once.
void check_table(const Shape& shape, const Sides& sides) {
  const auto follows = [](int& end, int start, int rows, int length, int limit) {
    if (start != end || length < 0 || length > rows || rows > limit - end) return false;
    end += rows;
    return true;
  };
  const auto is_shift = [](int value) { return value >= -kMaxShift && value <= kMaxShift; };
  for (int batch = 0; batch < shape.batch_size; ++batch) {
    int queries = 0, keys = 0;
    bool is_valid = true;
    for (int n = 0; n < shape.sequences && is_valid; ++n) {
      const Sequence own = sides.sequence(batch * shape.sequences + n);
      is_valid =
          follows(queries, own.query_start, own.query_rows, own.band.query_length,
                  shape.query_length) &&
          follows(keys, own.key_start, own.key_rows, own.band.key_length, shape.key_length) &&
          is_shift(own.band.low) && is_shift(own.band.high) && is_shift(own.query_offset);
    }
    if (!is_valid || queries != shape.query_length || keys != shape.key_length) {
      refuse("the sequences of batch element ", batch, " must lie end to end and fill its ",
             shape.query_length, " queries and ", shape.key_length,
             " keys, with lengths within their rows, and diagonals and offsets within ", kMaxShift,
             ".");
    }
  }
}

Side check_pattern_operand(const Shape& shape, const PatternNode& node, AnyBuffer buffer) {
  const auto check = [&](DataType type, int rows, int cols, int sizes = 0) {
    if (std::any_of(node.sizes, node.sizes + sizes, [](int n) { return n < 1 || n > kMaxShift; })) {
      refuse("a size in `pattern` does not lie between 1 and ", kMaxShift, ".");
    }
    return check_side(shape, "pattern", buffer, type, rows, cols);
  };
  switch (node.kind) {
    case PatternKind::kDiagonals:
      return check(DataType::S32, 1, 2);
    case PatternKind::kPrefix:
      return check(DataType::S32, 1, 1);
    case PatternKind::kChunks:
      return check(DataType::S32, 1, 1, /*sizes=*/1);
    case PatternKind::kSegments:
      return check(DataType::S32, kAnySize, 2 * Segments::kKeys);
    case PatternKind::kBlocks:
      return check(DataType::PRED, kAnySize, kAnySize, /*sizes=*/2);
    case PatternKind::kBits:
      return check(DataType::U32, kAnySize, kAnySize);
    default:
      refuse("`pattern` holds the unknown kind ", static_cast<int>(node.kind), ".");
  }
}

std::vector<PatternNode> check_pattern(const Shape& shape, xla::ffi::Span<const int32_t> program,
                                       const std::vector<AnyBuffer>& operands) {
  const auto require = [](bool holds) {
    if (holds) return;
    refuse(
        "`pattern` must be one postfix expression that reads each pattern operand once, of at "
        "most ",
        kMaxPatternOperands, ".");
  };
  require(program.size() % kNodeFields == 0 && operands.size() <= kMaxPatternOperands);
  std::vector<PatternNode> nodes;
  std::vector<int> uncombined;
  auto operand = operands.begin();
  for (size_t at = 0; at < program.size(); at += kNodeFields) {
    PatternNode node{PatternKind{program[at]}, 0, {}, {program[at + 1], program[at + 2]}};
    if (node.kind == PatternKind::kBoth || node.kind == PatternKind::kEither) {
      require(uncombined.size() >= 2);
      node.first_part = uncombined[uncombined.size() - 2];
      uncombined.resize(uncombined.size() - 2);
    } else {
      require(operand != operands.end());
      node.operand = check_pattern_operand(shape, node, *operand++);
    }
    uncombined.push_back(nodes.size());
    nodes.push_back(node);
  }
  require(uncombined.size() <= 1 && operand == operands.end());
  return nodes;
}

}  // namespace

Sides check_sides(const Shape& shape, Dtype element, const SideBuffers& buffers,
                  const SideAttributes& attributes) {
  const DataType real = element == Dtype::kFloat64 ? DataType::F64 : DataType::F32;
  const Sides sides{
      check_side(shape, "scale", buffers.scale, real),
      check_side(shape, "sequences", buffers.sequences, DataType::S32, 1,
                 sizeof(Sequence) / sizeof(int)),
      check_bias(shape, buffers.bias, real),
      check_option(shape, "slopes", buffers.slopes, real),
      check_option(shape, "sinks", buffers.sinks, real),
      check_option(shape, "seeds", buffers.seeds, DataType::U32),
      is_absent(buffers.bias) ? element : kernel_dtype("bias", buffers.bias.element_type()),
      check_pattern(shape, attributes.pattern, buffers.patterns),
      attributes.soft_cap,
      attributes.dropout_threshold,
      attributes.dropout_gain};
  if (sides.scale.heads != 1 || sides.sequences.heads != 1) {
    refuse("`scale` and `sequences` must be the same for all heads.");
  }
  check_table(shape, sides);
  return sides;
}

Tensor check_bias_gradient(const Inputs& inputs, AnyBuffer buffer) {
  if (is_absent(buffer)) return {};
  const Side& bias = inputs.sides.bias;
  const Dtype dtype = kernel_dtype("d_bias", buffer.element_type());
  if (!bias.data || dtype != inputs.sides.bias_dtype) refuse("`d_bias` needs a bias of its dtype.");
  expect("d_bias", buffer, buffer.element_type(),
         {inputs.shape.examples() / bias.sharing.outer_examples, bias.heads, bias.rows, bias.cols});
  const int64_t matrix = int64_t{bias.rows} * bias.cols;
  return {buffer.untyped_data(), dtype, bias.cols, bias.heads * matrix, bias.cols, matrix};
}

}  // namespace jaxflash::cpu
