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

ffi::Error LinearHandler(ffi::ThreadPool pool, F32 x, S32 count, U32 weights, F32 scales, F32 gain,
                         F32 bias, F32 residual, ffi::Result<F32> y, int64_t outputs, bool gated,
                         float epsilon) {
  const auto shape = x.dimensions();
  const Linear op = {shape[0], shape[1], shape[2], outputs, x.typed_data(), count.typed_data(),
                     static_cast<const char*>(weights.untyped_data()),
                     int(weights.dimensions().back() / kPanel), gated, Optional(scales),
                     Optional(gain), epsilon, Optional(bias), Optional(residual), y->typed_data()};
  if (int64_t(weights.size_bytes()) != kPlanes * op.plane_bytes())
    return ffi::Error::InvalidArgument("the weights were packed for another shape or CPU");
  Run(op, Borrow(pool));
  return ffi::Error::Success();
}

// The cache's results alias its operands, so only the results are used.
ffi::Error AttentionHandler(ffi::ThreadPool pool, F32, F32, F32 qkv, S32 start, S32 count,
                            S32 positions, Pred mask, F32 cos, F32 sin, F32 query_gain,
                            F32 key_gain, ffi::Result<F32> keys, ffi::Result<F32> values,
                            ffi::Result<F32> out, int64_t window, float epsilon) {
  const auto cache = keys->dimensions();
  const Attention op = {cache[0], qkv.dimensions()[1], out->dimensions()[2] / cache[3], cache[1],
                        cache[3], cache[2], window, qkv.typed_data(), start.typed_data(),
                        count.typed_data(), positions.typed_data(), mask.typed_data(),
                        cos.typed_data(), sin.typed_data(), Optional(query_gain),
                        Optional(key_gain), epsilon, keys->typed_data(), values->typed_data(),
                        out->typed_data()};
  if (op.dim % kLanes || op.slots % kLanes)
    return ffi::Error::InvalidArgument("heads and caches must be whole vectors long");
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t first = op.start[b], n = op.count[b];
    if (n > 0 && (first < 0 || n > op.tokens || first + n > op.slots))
      return ffi::Error::InvalidArgument("new tokens do not fit the cache");
  }
  Run(op, Borrow(pool));
  return ffi::Error::Success();
}

// Slot start + t takes what slot start + path[t] holds, for t up to the row's depth.
ffi::Error CompactHandler(F32, F32, S32 start, S32 path, S32 depth, ffi::Result<F32> keys,
                          ffi::Result<F32> values) {
  const auto cache = keys->dimensions();
  const int64_t tokens = path.dimensions()[1], slots = cache[2], dim = cache[3];
  for (int64_t b = 0; b < cache[0]; ++b) {
    for (int64_t t = 0; t <= depth.typed_data()[b] && t < tokens; ++t) {
      const int64_t first = start.typed_data()[b], from = first + path.typed_data()[b * tokens + t];
      if (from == first + t) continue;
      if (first < 0 || from < first + t || from >= slots)
        return ffi::Error::InvalidArgument("the path is not one of a tree in the cache");
      for (int64_t head = b * cache[1]; head < (b + 1) * cache[1]; ++head) {
        for (float* array : {keys->typed_data(), values->typed_data()})
          std::copy_n(array + (head * slots + from) * dim, dim,
                      array + (head * slots + first + t) * dim);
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
extern "C" int SpecjaxPanel() { return specjax::kPanel; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxLinear, specjax::LinearHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::S32>().Arg<specjax::U32>()  // x, count, weights
        .Arg<specjax::F32>().Arg<specjax::F32>()                      // scales, gain
        .Arg<specjax::F32>().Arg<specjax::F32>()                      // bias, residual
        .Ret<specjax::F32>()
        .Attr<int64_t>("outputs").Attr<bool>("gated").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxAttention, specjax::AttentionHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::F32>().Arg<specjax::F32>()   // keys, values, qkv
        .Arg<specjax::S32>().Arg<specjax::S32>().Arg<specjax::S32>()   // start, count, positions
        .Arg<specjax::Pred>().Arg<specjax::F32>().Arg<specjax::F32>()  // mask, cos, sin
        .Arg<specjax::F32>().Arg<specjax::F32>()                       // query and key gains
        .Ret<specjax::F32>().Ret<specjax::F32>().Ret<specjax::F32>()
        .Attr<int64_t>("window").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxCompact, specjax::CompactHandler,
    ffi::Ffi::Bind()
        .Arg<specjax::F32>().Arg<specjax::F32>()                      // keys, values
        .Arg<specjax::S32>().Arg<specjax::S32>().Arg<specjax::S32>()  // start, path, depth
        .Ret<specjax::F32>().Ret<specjax::F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxTop, specjax::TopHandler,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<specjax::F32>().Arg<specjax::S32>()  // x, count
        .Ret<specjax::F32>().Ret<specjax::S32>().Ret<specjax::F32>());
