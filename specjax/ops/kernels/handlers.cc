// Binds the kernels to XLA. An empty array stands for an operand that is absent.
#include "attention.h"
#include "linear.h"
#include "top.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace specjax {
namespace {

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;
using Pred = ffi::Buffer<ffi::PRED>;

const float* Optional(const F32& array) {
  return array.element_count() ? array.typed_data() : nullptr;
}

Pool Borrow(ffi::ThreadPool& pool) {
  return {int(pool.num_threads()), [&pool](void (*task)()) { pool.Schedule([task] { task(); }); }};
}

ffi::Error LinearHandler(ffi::ThreadPool pool, F32 x, S32 count, U32 weights, U32 scales, F32 gain,
                         F32 bias, F32 residual, ffi::Result<F32> y, int64_t outputs,
                         int32_t coding, int32_t bits, int32_t group, bool gated, float epsilon) {
  const auto shape = x.dimensions();
  const Linear op = {shape[0], shape[1], shape[2], outputs, x.typed_data(), count.typed_data(),
                     static_cast<const char*>(weights.untyped_data()), Coding(coding), bits, group,
                     static_cast<const Floats*>(scales.untyped_data()), gated, Optional(gain),
                     epsilon, Optional(bias), Optional(residual), y->typed_data()};
  if (int64_t(weights.size_bytes()) != kPlanes * op.plane_bytes() ||
      scales.size_bytes() != op.panels() * op.scale_vectors() * sizeof(Floats))
    return ffi::Error::InvalidArgument("the weights were packed for another shape or CPU");
  Run(op, Borrow(pool));
  return ffi::Error::Success();
}

Pages PagesOf(const F32& cache, const S32& table) {
  const auto shape = cache.dimensions();
  if (!table.element_count()) return {nullptr, 1, shape[1], shape[2], shape[3]};
  return {table.typed_data(), table.dimensions()[1], shape[1], shape[2], shape[3]};
}

// The cache's results alias its operands, so only the results are used.
ffi::Error AttentionHandler(ffi::ThreadPool pool, F32, F32, S32 table, F32 qkv, S32 start,
                            S32 count, S32 positions, Pred mask, F32 cos, F32 sin, F32 query_gain,
                            F32 key_gain, ffi::Result<F32> keys, ffi::Result<F32> values,
                            ffi::Result<F32> out, int64_t window, float epsilon) {
  const Pages pages = PagesOf(*keys, table);
  const auto shape = out->dimensions();
  const Attention op = {shape[0], shape[1], shape[2] / pages.dim, pages.kv_heads, pages.dim,
                        pages.per_row * pages.size, window, qkv.typed_data(), start.typed_data(),
                        count.typed_data(), positions.typed_data(), mask.typed_data(),
                        cos.typed_data(), sin.typed_data(), Optional(query_gain),
                        Optional(key_gain), epsilon, pages, keys->typed_data(),
                        values->typed_data(), out->typed_data()};
  if (op.dim % kStrip || pages.size % kStrip)
    return ffi::Error::InvalidArgument("heads and pages must be whole strips long");
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t first = op.start[b], n = op.count[b];
    if (n > 0 && (first < 0 || n > op.tokens || first + n > op.slots))
      return ffi::Error::InvalidArgument("new tokens do not fit the cache");
  }
  Run(op, Borrow(pool));
  return ffi::Error::Success();
}

// Slot start + t takes what slot start + path[t] holds, for t up to the row's depth.
ffi::Error CompactHandler(F32, F32, S32 table, S32 start, S32 path, S32 depth,
                          ffi::Result<F32> keys, ffi::Result<F32> values) {
  const Pages pages = PagesOf(*keys, table);
  const int64_t batch = path.dimensions()[0], tokens = path.dimensions()[1];
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t t = 0; t <= depth.typed_data()[b] && t < tokens; ++t) {
      const int64_t first = start.typed_data()[b], from = first + path.typed_data()[b * tokens + t];
      if (from == first + t) continue;
      if (first < 0 || from < first + t || from >= pages.per_row * pages.size)
        return ffi::Error::InvalidArgument("the path is not one of a tree in the cache");
      for (int64_t g = 0; g < pages.kv_heads; ++g) {
        const float* key = keys->typed_data() + pages.key(b, g, from);
        float* column = keys->typed_data() + pages.key(b, g, first + t);
        for (int64_t i = 0; i < pages.dim * kStrip; i += kStrip) column[i] = key[i];
        std::copy_n(values->typed_data() + pages.value(b, g, from), pages.dim,
                    values->typed_data() + pages.value(b, g, first + t));
      }
    }
  }
  return ffi::Error::Success();
}

ffi::Error TopHandler(ffi::ThreadPool pool, F32 x, S32 count, ffi::Result<F32> values,
                      ffi::Result<S32> indices, ffi::Result<F32> totals) {
  const auto shape = x.dimensions();
  const Top op = {shape[0], shape[1], shape[2], values->dimensions()[2], x.typed_data(),
                  count.typed_data(), values->typed_data(), indices->typed_data(),
                  totals->element_count() ? totals->typed_data() : nullptr};
  if (op.keep < 1 || op.keep > op.width)
    return ffi::Error::InvalidArgument("a row has not that many columns");
  Run(op, Borrow(pool));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace specjax

extern "C" int SpecjaxLanes() { return specjax::kLanes; }
extern "C" int SpecjaxPlanes() { return specjax::kPlanes; }
extern "C" int SpecjaxPanel() { return specjax::kPanel; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxLinear, specjax::LinearHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::S32>().Arg<specjax::U32>()  // x, count, weights
        .Arg<specjax::U32>().Arg<specjax::F32>()                      // scales, gain
        .Arg<specjax::F32>().Arg<specjax::F32>()                      // bias, residual
        .Ret<specjax::F32>()
        .Attr<int64_t>("outputs").Attr<int32_t>("coding").Attr<int32_t>("bits")
        .Attr<int32_t>("group").Attr<bool>("gated").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxAttention, specjax::AttentionHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::F32>().Arg<specjax::S32>()   // keys, values, table
        .Arg<specjax::F32>()                                           // qkv
        .Arg<specjax::S32>().Arg<specjax::S32>().Arg<specjax::S32>()   // start, count, positions
        .Arg<specjax::Pred>().Arg<specjax::F32>().Arg<specjax::F32>()  // mask, cos, sin
        .Arg<specjax::F32>().Arg<specjax::F32>()                       // query and key gains
        .Ret<specjax::F32>().Ret<specjax::F32>().Ret<specjax::F32>()
        .Attr<int64_t>("window").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxCompact, specjax::CompactHandler,
    ffi::Ffi::Bind()
        .Arg<specjax::F32>().Arg<specjax::F32>().Arg<specjax::S32>()  // keys, values, table
        .Arg<specjax::S32>().Arg<specjax::S32>().Arg<specjax::S32>()  // start, path, depth
        .Ret<specjax::F32>().Ret<specjax::F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxTop, specjax::TopHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::S32>()  // x, count
        .Ret<specjax::F32>().Ret<specjax::S32>().Ret<specjax::F32>());
