#pragma once

#include <string_view>

namespace cudagraph_ext::detail {

/// What every generated kernel begins with. It includes no header, as those take NVRTC longer than
/// all the rest.
constexpr std::string_view kElementwiseCode = R"cuda(
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

template <class T> struct Exactly { using Type = T; };
template <class T> using Same = typename Exactly<T>::Type;
template <class A, class B> constexpr bool kIs = false;
template <class A> constexpr bool kIs<A, A> = true;

template <class T> inline T wide(T x) { return x; }
inline float wide(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
inline float wide(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class To, class From> inline To cast(From x) {
  if constexpr (kIs<To, From>) {
    return x;
  } else if constexpr (kIs<To, float16>) {
    To y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(float(wide(x))));
    return y;
  } else if constexpr (kIs<To, bfloat16>) {
    const float real = wide(x);
    To y;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(real));
#else
    const uint32 bits = __float_as_uint(real);
    y.bits = real != real ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return y;
  } else if constexpr (kIs<To, uint8>) {
    return To(int64(wide(x)));
  } else {
    return To(wide(x));
  }
}
template <class T, class From> inline auto like(T, From x) { return wide(cast<T>(x)); }

// Floats round after each of these. Integers wrap around.
template <class T> inline T madd(T a, Same<T> b, Same<T> c) {
  if constexpr (kIs<T, float>) return __fmaf_rn(a, b, c);
  else return T(uint64(a) * uint64(b) + uint64(c));
}
template <class T> inline T mul(T a, Same<T> b) {
  if constexpr (kIs<T, float>) return __fmul_rn(a, b); else return madd(a, b, 0);
}
inline float add(float a, float b) { return __fadd_rn(a, b); }
inline float sub(float a, float b) { return add(a, -b); }

// Arithmetic gives one NaN, and a compiler that cancels two signs would let another through.
inline float as_computed(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }
template <class T> inline T neg(T x) {
  if constexpr (kIs<T, float>) return as_computed(-x); else return T(0 - uint64(x));
}
template <class T> inline T magnitude(T x) {
  if constexpr (kIs<T, float>) return as_computed(fabs(x)); else return x < 0 ? neg(x) : x;
}
template <class T> inline T larger(T a, T b) {
  if constexpr (kIs<T, float>) return fmax(a, b); else return a < b ? b : a;
}
template <class T> inline T smaller(T a, T b) {
  if constexpr (kIs<T, float>) return fmin(a, b); else return b < a ? b : a;
}
template <class T> inline T flip(T x) {
  if constexpr (kIs<T, bool>) return !x; else return ~x;
}

constexpr double kRootOfHalf = 0.70710678118654752440;
constexpr double kRootOfTwoOverPi = 1.41421356237309504880 * 1.12837916709551257390 * 0.5;
constexpr double kGeluCubic = 0.044715;
inline float infinity() { return __uint_as_float(0x7f800000); }
inline float sigmoid(float x) { return 1 / add(exp(-x), 1); }
inline float relu6(float x) { return x < 0 ? 0 : 6 < x ? 6 : x; }
inline float gelu_tanh(float x) {
  return tanh(mul(madd(mul(mul(x, x), x), kGeluCubic, x), kRootOfTwoOverPi));
}

inline uint32 quotient(uint32 x, uint64 shift_and_magic) {
  return (__umulhi(x, uint32(shift_and_magic)) + x) >> uint32(shift_and_magic >> 32);
}

// A check also runs a kernel when its inputs are gone.
inline uint32 checked(int64 index, uint32 size, const uint64* checksum) {
  if (uint64(index) < size) return index;
  if (checksum == nullptr) __assertfail("index out of bounds", "a fused kernel", 0, "", 1);
  return 0;
}

template <class T, int kCount> struct alignas(sizeof(T) * kCount) Pack { T at[kCount]; };
template <int kCount, class T> inline Pack<T, kCount> load(const T* from) {
  return *reinterpret_cast<const Pack<T, kCount>*>(from);
}
template <class T, class... More> inline void store(T* to, More... values) {
  *reinterpret_cast<Pack<T, sizeof...(More)>*>(to) = {{values...}};
}

inline uint64 bits_of(float x) { return __float_as_uint(x); }
inline uint64 bits_of(float16 x) { return x.bits; }
inline uint64 bits_of(bfloat16 x) { return x.bits; }
template <class T> inline uint64 bits_of(T x) { return x; }

// A hash of the values that are meant for an address, or of those that are there.
template <class T, class... More> inline uint64 digest(bool there, const T* to, More... values) {
  Pack<T, sizeof...(More)> pack{{values...}};
  if (there) pack = load<sizeof...(More)>(to);
  uint64 hash = uint64(to) << 16;
  for (const T value : pack.at) {
    hash = (hash ^ bits_of(value)) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return there ? 0 - hash : hash;
}
)cuda";

/// For kernels with reductions. A block puts its row in shared memory, and a few of its threads
/// then add it up in the order of torch's kernel, so the work around a reduction may have any
/// layout.
constexpr std::string_view kRowCode = R"cuda(
extern __shared__ float4 shared_memory[];
inline float* scratch() { return reinterpret_cast<float*>(shared_memory); }

template <class... More> inline const float* share(uint32 length, More... values) {
  float* row = scratch() + 20;
  const float own[] = {values...};
  const uint32 first = threadIdx.x * sizeof...(More);
  if (first < length) {
    for (int i = 0; i < sizeof...(More); ++i) row[first + i] = own[i];
  }
  __syncthreads();
  return row;
}

// Gives all threads what the first has.
inline float publish(float value) {
  if (threadIdx.x == 0) scratch()[0] = value;
  __syncthreads();
  return scratch()[0];
}

inline float above(float value, int lanes) { return __shfl_down_sync(~0u, value, lanes); }
inline float warp_sum(float sum, int width) {
  for (int lanes = width / 2; lanes > 0; lanes /= 2) sum = add(sum, above(sum, lanes));
  return sum;
}

// What one of kWidth threads of `sum` adds up. `skew` elements lie between the last aligned pack and
// the row.
template <int kWidth, int kPack>
inline float thread_sum(const float* row, uint32 length, uint32 skew, uint32 thread) {
  constexpr int kSums = kPack == 1 ? 4 : kPack;
  float sums[kSums] = {};
  if constexpr (kPack == 1) {
    for (int k = 0; k < kSums; ++k) {
      for (uint32 i = thread + k * kWidth; i < length; i += kSums * kWidth) {
        sums[k] = add(sums[k], row[i]);
      }
    }
  } else {
    if (skew > 0) {
      if (thread >= skew && thread < kPack) sums[0] = add(sums[0], row[thread - skew]);
      row += kPack - skew;
      length -= kPack - skew;
    }
#pragma unroll 2
    for (uint32 i = thread; i < length / kPack; i += kWidth) {
      for (int k = 0; k < kPack; ++k) sums[k] = add(sums[k], row[i * kPack + k]);
    }
    if (thread < length % kPack) sums[0] = add(sums[0], row[length / kPack * kPack + thread]);
  }
  for (int k = 1; k < kSums; ++k) sums[0] = add(sums[0], sums[k]);
  return sums[0];
}

// A row's warps are added by halves, and then the lanes.
template <int kWidth, int kPack> inline float row_sum(const float* row, uint32 length, uint32 skew) {
  constexpr int kWarps = (kWidth + 31) / 32;
  float sum = 0;
  if (threadIdx.x < 32 * kWarps) sum = thread_sum<kWidth, kPack>(row, length, skew, threadIdx.x);
  if constexpr (kWarps > 1) {
    float* partial = const_cast<float*>(row);
    __syncthreads();
    if (threadIdx.x < kWidth) partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < 32) {
      float sums[kWarps];
      for (int w = 0; w < kWarps; ++w) sums[w] = partial[32 * w + threadIdx.x];
#pragma unroll
      for (int half = kWarps / 2; half > 0; half /= 2) {
        for (int w = 0; w < half; ++w) sums[w] = add(sums[w], sums[w + half]);
      }
      sum = sums[0];
    }
  }
  if (threadIdx.x < 32) sum = warp_sum(sum, kWidth < 32 ? kWidth : 32);
  return publish(sum);
}

// These two are softmax's.
inline float row_sum_by_lanes(const float* row, uint32 length) {
  float sum = 0;
  if (threadIdx.x < 32) {
    for (uint32 i = threadIdx.x; i < length; i += 32) sum = add(sum, row[i]);
    sum = warp_sum(sum, 32);
  }
  return publish(sum);
}

inline float row_max(const float* row, uint32 length) {
  float most = -infinity();
  if (threadIdx.x < 32) {
    for (uint32 i = threadIdx.x; i < length; i += 32) most = fmax(most, row[i]);
    for (int lanes = 16; lanes > 0; lanes /= 2) most = fmax(most, above(most, lanes));
  }
  return publish(most);
}

// Layer norm's four warps each take every 128th pack of four. They are joined as (0 2) (1 3).
template <class State, class Add, class Join>
inline State over_four_warps(const float* row, uint32 length, Add add_one, Join join) {
  State* states = reinterpret_cast<State*>(scratch() + 4);
  if (threadIdx.x < 128) {
    State state{};
    for (uint32 i = threadIdx.x; i < length / 4; i += 128) {
      for (const float value : load<4>(row + 4 * i).at) state = add_one(state, value);
    }
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) state = join(state, above(state, lanes));
    if (threadIdx.x % 32 == 0) states[threadIdx.x / 32] = state;
  }
  __syncthreads();
  return join(join(states[0], states[2]), join(states[1], states[3]));
}

inline float row_mean_square(const float* row, uint32 length) {
  const auto add_one = [](float sum, float value) { return madd(value, value, sum); };
  const auto join = [](float one, float other) { return add(one, other); };
  return over_four_warps<float>(row, length, add_one, join) / float(length);
}

// Welford's. Until the end, `variance` is not yet divided by the count.
struct Moments { float mean, variance, count; };
inline Moments above(Moments own, int lanes) {
  return {above(own.mean, lanes), above(own.variance, lanes), above(own.count, lanes)};
}

inline Moments row_moments(const float* row, uint32 length) {
  const auto add_one = [](Moments old, float value) {
    const float delta = sub(value, old.mean);
    const float mean = madd(delta, 1 / (old.count + 1), old.mean);
    return Moments{mean, madd(delta, sub(value, mean), old.variance), old.count + 1};
  };
  const auto join = [](Moments own, Moments other) {
    const float count = own.count + other.count;
    if (count == 0) return Moments{};
    const float part = mul(own.count, 1 / count);
    const float delta = sub(own.mean, other.mean);
    return Moments{
        madd(other.mean, mul(other.count, 1 / count), mul(part, own.mean)),
        madd(part, mul(mul(delta, delta), other.count), add(own.variance, other.variance)), count};
  };
  Moments all = over_four_warps<Moments>(row, length, add_one, join);
  all.variance /= float(length);
  return all;
}
)cuda";

}  // namespace cudagraph_ext::detail
