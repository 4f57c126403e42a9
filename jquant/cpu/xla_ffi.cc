// The core's entry points as XLA custom calls. jquant/array/ops/cpu.py makes the calls.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <vector>

#include "core/jquant.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

template <class Buffer>
jq_buffer view(const Buffer& buffer) {
  return {buffer.untyped_data(), int64_t(buffer.size_bytes())};
}

// Empty, if the call has no such argument.
jq_buffer optional(ffi::RemainingArgs arguments, size_t index) {
  auto buffer = arguments.get<ffi::AnyBuffer>(index);
  return buffer.has_value() ? view(*buffer) : jq_buffer{nullptr, 0};
}

ffi::Error status(const char* error) {
  return error ? ffi::Error::InvalidArgument(std::string("jquant: ") + error)
               : ffi::Error::Success();
}

using Specs = ffi::Span<const int64_t>;

// Gives none unless there are `count`. Those of earlier exports lack the last field, `hadamard`.
std::vector<jq_spec> specs_of(Specs words, size_t count) {
  const size_t bytes = words.size() * sizeof(int64_t);
  if (bytes != count * sizeof(jq_spec) && bytes != count * offsetof(jq_spec, hadamard)) return {};
  std::vector<jq_spec> specs(count);
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(&specs[i], words.begin() + i * words.size() / count, bytes / count);
  }
  return specs;
}

// `parts` holds, for each weight, its codes and then the grids that its spec lists. Gives no
// products if the specs and the results do not pair up.
std::vector<jq_product> products_of(const std::vector<jq_spec>& specs, ffi::RemainingArgs parts,
                                    ffi::RemainingRets results) {
  std::vector<jq_product> products(specs.size());
  size_t used = 0;
  auto next_part = [&] { return optional(parts, used++); };
  for (size_t i = 0; i < products.size(); ++i) {
    jq_product& product = products[i];
    product.spec = &specs[i];
    product.codes = next_part();
    for (int grid = 0; grid < JQ_GRIDS; ++grid) {
      if (product.spec->grids[grid].inputs) product.grids[grid] = next_part();
    }
    auto y = results.get<ffi::Buffer<ffi::F32>>(i);
    if (!y.has_value()) return {};
    product.y = (*y)->typed_data();
    product.y_bytes = (*y)->size_bytes();
  }
  return products;
}

ffi::Error matmul(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs parts, ffi::RemainingRets results,
                  Specs words, bool fast) {
  const auto specs = specs_of(words, results.size());
  auto products = products_of(specs, parts, results);
  if (products.empty()) return status("there is no weight");
  // The results [*stack, rows, outputs] give the stack, as x may have one matrix for all of it.
  auto shape = (*results.get<ffi::AnyBuffer>(0))->dimensions();
  int64_t stack = 1;
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) stack *= shape[axis];
  const int64_t rows = x.dimensions()[1];
  return status(jq_matmul(view(x), stack, rows, products.data(), products.size(), fast));
}

ffi::Error gathered_matmul(ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::S32> members,
                           ffi::RemainingArgs parts, ffi::RemainingRets results, Specs words,
                           int64_t stack, bool fast) {
  const auto specs = specs_of(words, results.size());
  auto products = products_of(specs, parts, results);
  if (products.size() != 1) return status("there must be one weight");
  return status(jq_gathered_matmul(view(x), members.typed_data(), members.element_count(), stack,
                                   products.data(), fast));
}

ffi::Error attend(ffi::BufferR4<ffi::F32> queries, ffi::AnyBuffer keys, ffi::AnyBuffer values,
                  ffi::BufferR3<ffi::PRED> mask, ffi::Buffer<ffi::F32> key_peaks,
                  ffi::Buffer<ffi::F32> value_peaks, ffi::RemainingArgs scoring,
                  ffi::ResultBufferR4<ffi::F32> y, int64_t dtype) {
  if (keys.dimensions().size() != 4 || y->size_bytes() != queries.size_bytes()) {
    return status("the cache or the result has the wrong shape");
  }
  auto shape = queries.dimensions(), cache = keys.dimensions();
  jq_attention attention = {shape[0],
                            shape[1],
                            shape[2],
                            cache[1],
                            cache[2],
                            shape[3],
                            dtype,
                            view(queries),
                            view(keys),
                            view(values),
                            view(mask),
                            y->typed_data(),
                            view(key_peaks),
                            view(value_peaks),
                            optional(scoring, 0),
                            optional(scoring, 1)};
  return status(jq_attend(&attention));
}

// Copies each token's features [batch, heads, tokens, depth] to its slot in the cache, in place.
ffi::Error write_slots(ffi::BufferR4<ffi::BF16> old, ffi::BufferR4<ffi::BF16> tokens,
                       ffi::BufferR2<ffi::S32> slots, ffi::ResultBufferR4<ffi::BF16> cache) {
  const auto from = tokens.dimensions(), to = cache->dimensions(), each = slots.dimensions();
  if (old.typed_data() != cache->typed_data() || from[0] != to[0] || from[1] != to[1] ||
      from[3] != to[3] || each[0] != from[0] || each[1] != from[2]) {
    return status("the tokens do not fit the cache");
  }
  for (int64_t head = 0; head < from[0] * from[1]; ++head) {
    for (int64_t token = 0; token < from[2]; ++token) {
      const int64_t slot = slots.typed_data()[head / from[1] * from[2] + token];
      if (slot < 0 || slot >= to[2]) continue;
      std::copy_n(tokens.typed_data() + (head * from[2] + token) * from[3], from[3],
                  cache->typed_data() + (head * to[2] + slot) * to[3]);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jq_xla_matmul, matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Specs>("specs")
                                  .Attr<bool>("fast"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jq_xla_gathered_matmul, gathered_matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Specs>("specs")
                                  .Attr<int64_t>("stack")
                                  .Attr<bool>("fast"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jq_xla_attend, attend,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR3<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<int64_t>("dtype"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jq_xla_write_slots, write_slots,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::BF16>>()
                                  .Arg<ffi::BufferR4<ffi::BF16>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR4<ffi::BF16>>());

#pragma GCC visibility pop
