#include "python/binding/payload.h"

#include "python/binding/package.h"

namespace expertd::binding {
namespace {

constexpr std::array kCasts{EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_CAST_FP8,
                            EXPERTD_FORMAT_CAST_FP8_POW2, EXPERTD_FORMAT_CAST_NVFP4};
constexpr int kAlignedColumns = EXPERTD_SCALES_TILED + 1;

}  // namespace

Payload::Payload(const Call& call, Arg x_given, Arg scales_given, Arg cast, Arg scale_layout,
                 expertd_dispatch_args& args)
    : device_(call.device) {
  const expertd_format format = kCasts[ReadChoice<"", "fp8", "fp8_pow2", "nvfp4">("cast", cast)];
  const int layout =
      ReadChoice<"row", "column", "ue8m0", "tiled", "aligned_column">("scale_layout", scale_layout);
  aligns_columns_ = layout == kAlignedColumns;
  scale_layout_ =
      aligns_columns_ ? EXPERTD_SCALES_BY_COLUMN : static_cast<expertd_scale_layout>(layout);
  if (scale_layout_ == EXPERTD_SCALES_UE8M0 && format != EXPERTD_FORMAT_CAST_FP8_POW2) {
    Refuse("scale_layout", scale_layout, "another unless the cast is 'fp8_pow2'");
  }
  const Tensor x = call.WithoutGradients(device_.Read("x", x_given));
  const Tensor scales = call.WithoutGradients(device_.Read("scales", scales_given));
  const bool casts = format != EXPERTD_FORMAT_BF16;
  if (casts && scales.absent() == (format == EXPERTD_FORMAT_CAST_NVFP4)) {
    Refuse("cast", cast, "'nvfp4' with the global scale in `scales`, or an FP8 cast without them");
  }
  const bool opaque = !casts && (!scales.absent() || x.type == Type::kUint8);
  const bool typed = opaque ? x.item_bytes == 1 : x.type == Type::kBfloat16;
  if (!x.here || !typed || x.dims != 2 || x.shape[0] != args.tokens) {
    x.Refuse(device_.On((opaque ? "FP8 or other bytes [" : "bfloat16 [") +
                        std::to_string(args.tokens) + ", hidden]"));
  }
  if (!x.contiguous && (x.strides[1] != 1 || x.strides[0] < x.shape[1])) {
    x.Refuse("made of dense rows that do not overlap");
  }
  args.shape.format = format;
  args.shape.hidden = Narrow(x.shape[1]);
  args.x = x.data;
  args.x_stride = x.contiguous ? 0 : x.strides[0] * x.item_bytes;
  args.x_scales = scales.data;
  args.scale_layout = scale_layout_;

  if (opaque) {
    ReadOpaque(x, scales, args);
  } else if (format == EXPERTD_FORMAT_CAST_NVFP4) {
    if (!scales.here || scales.type != Type::kFloat32 || scales.elements != 1) {
      scales.Refuse(device_.On("one float32"));
    }
    row_dtype_ = DtypeOf(Type::kUint8);
    scale_dtype_ = DtypeOf(Type::kFp8);
    scale_item_bytes_ = 1;
  } else {
    row_dtype_ = DtypeOf(casts ? Type::kFp8 : Type::kBfloat16);
    row_item_bytes_ = casts ? 1 : 2;
    scale_dtype_ = DtypeOf(Type::kFloat32);
  }
}

void Payload::ReadOpaque(const Tensor& x, const Tensor& scales, expertd_dispatch_args& args) {
  row_dtype_ = Get<"dtype">(x.object);
  args.shape.format = scales.absent() ? EXPERTD_FORMAT_BYTES : EXPERTD_FORMAT_FP8;
  if (!scales.absent()) {
    const int64_t width = scales.shape[1];
    const bool shaped = scales.here && scales.Has({args.tokens, width}) && width != 0;
    // The library reads two strides of 0 as dense.
    const bool repeats = scales.strides[0] == 0 && scales.strides[1] == 0 && scales.elements > 1;
    if (shaped && scales.item_bytes == kWord && !repeats) {
      args.x_scales_row_stride = scales.strides[0];
      args.x_scales_word_stride = scales.strides[1];
    } else if (!shaped || scales.item_bytes != 1 || width % kWord != 0 || !scales.contiguous) {
      const std::string tokens = std::to_string(args.tokens);
      scales.Refuse(device_.On("float32 or int32 [" + tokens + ", words], or contiguous bytes [" +
                               tokens + ", 4 * words],"));
    }
    args.shape.scale_words = Narrow(width * scales.item_bytes / kWord);
    scale_dtype_ = Get<"dtype">(scales.object);
    scale_item_bytes_ = scales.item_bytes;
  }
  // The tag stands for the two types, on which the ranks must agree.
  args.tag = ReadCount("tag", Package::Get().tag_of(row_dtype_, scale_dtype_).get());
}

void Payload::AddRows(Allocation& allocation, Output& rows, const expertd_sizes& sizes,
                      expertd_layout layout) const {
  const int64_t width = sizes.row_bytes / row_item_bytes_;
  if (layout != EXPERTD_LAYOUT_EXPERT) return allocation.Add(rows, row_dtype_, {sizes.rows, width});
  allocation.Add(rows, row_dtype_, {sizes.local_experts, sizes.rows, width});
}

Output Payload::GivenRows(const Tensor& out, const expertd_sizes& sizes) const {
  const int64_t width = sizes.row_bytes / row_item_bytes_;
  if (!out.here || !out.Has({sizes.rows, width}) || !out.contiguous ||
      Get<"dtype">(out.object).get() != row_dtype_.get()) {
    out.Refuse(device_.On("contiguous " + Text(row_dtype_) + " [" + std::to_string(sizes.rows) +
                          ", " + std::to_string(width) + "]"));
  }
  return {Object::Share(out.object), out.data};
}

// The library describes words. Scales of single bytes keep their type where a word's bytes are
// neighbours in the tensor's last dimension, and otherwise come as int32.
void Payload::AddScales(Allocation& allocation, Output& scales, const expertd_sizes& sizes) const {
  size_t dims = sizes.scale_dims;
  if (dims == 0) return;
  std::array<int64_t, std::size(expertd_sizes{}.scale_shape) + 1> shape{};
  static_assert(shape.size() <= Allocation::kMostDims);
  auto strides = shape;
  std::ranges::copy(sizes.scale_shape, shape.begin());
  std::ranges::copy(sizes.scale_strides, strides.begin());
  const bool of_bytes = scale_item_bytes_ == 1;
  const bool as_words = scale_layout_ == EXPERTD_SCALES_UE8M0 ||
                        (of_bytes && scale_layout_ == EXPERTD_SCALES_BY_COLUMN);
  if (of_bytes && !as_words) {
    if (scale_layout_ == EXPERTD_SCALES_TILED) shape[dims++] = 1;
    for (int64_t& stride : strides) stride *= kWord;
    shape[dims - 1] *= kWord;
    strides[dims - 1] = 1;
  }
  allocation.Add(scales, as_words ? DtypeOf(Type::kInt32) : scale_dtype_,
                 std::span(shape).first(dims), std::span(strides).first(dims));
}

}  // namespace expertd::binding
