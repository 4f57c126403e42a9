// Compiled once per instruction set, with JQ_KERNELS as the name of the result.
#include "attention.h"
#include "exact.h"
#include "fast.h"

namespace jquant {
namespace {

// Calls `use` with a null pointer to the spec's type of Codes.
template <class Use>
void with_format(const jq_spec& spec, Use use) {
#define JQ_FORMAT(kind_, bits_) \
  if (spec.kind == kind_ && spec.bits == bits_) return use(static_cast<Codes<kind_, bits_>*>(0));
  JQ_FORMATS(JQ_FORMAT)
#undef JQ_FORMAT
}

template <class Format>
void multiply_as(Format*, const Weight& weight, const Activations& x, Range rows, Range outputs,
                 float* y) {
#if JQ_BYTE_DOT
  if constexpr (Format::kHasBytes) {
    if (x.rounded) return multiply_fast<Format>(weight, x, rows, outputs, y);
  }
#endif
  if (x.rows > 1) return multiply_rows<Format>(weight, x, rows, outputs, y);
  if constexpr (Format::kHasHalves) {
    if (Format::fits_halves(*weight.spec)) {
      return multiply_row<Format, ByFloat16<Format>>(weight, x.values, outputs, y);
    }
  }
  multiply_row<Format, ByValues<Format>>(weight, x.values, outputs, y);
}

void multiply(const Weight& weight, const Activations& x, Range rows, Range outputs, float* y) {
  with_format(*weight.spec,
              [&](auto* format) { multiply_as(format, weight, x, rows, outputs, y); });
}

#if JQ_BYTE_DOT
template <class Format>
void round_as(Format*, const Weight& weight, const Activations& x, Range rows) {
  if constexpr (Format::kHasBytes) round_rows<Format>(weight, x, rows);
}

void round(const Weight& weight, const Activations& x, Range rows) {
  with_format(*weight.spec, [&](auto* format) { round_as(format, weight, x, rows); });
}
#else
constexpr decltype(Kernels::round_rows) round = nullptr;
#endif

void attend(const AttentionPiece& piece) {
  constexpr decltype(&attend) kLoops[] = {attend_as<JQ_F32>, attend_as<JQ_BF16>,
                                          attend_as<JQ_F16>, attend_as<JQ_E4M3>,
                                          nullptr,           attend_as<JQ_I8>};
  kLoops[piece.dtype](piece);
}

}  // namespace

extern const Kernels JQ_KERNELS = {round, multiply, attend};

}  // namespace jquant
