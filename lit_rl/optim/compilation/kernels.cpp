// What a compiled update does besides Inductor's loops. Each kernel takes an array of 64-bit words.
// products.py, scatters.py, tape.py and native_adam.py say why, and what the words are.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

// Fewer threads may do the same shares of the work, which leaves every result as it is.
extern "C" {
int64_t most_threads = INT64_MAX;
}

namespace {

// A tile of the result stays in registers: kRows rows of up to kVectors vectors.
#ifdef __AVX512F__
constexpr int kLanes = 16, kVectors = 4;
#else
constexpr int kLanes = 8, kVectors = 2;
#endif
constexpr int kRows = 6, kWidth = kLanes * kVectors;
constexpr int64_t kDepth = 256;               // of a panel of b, which then stays in the cache
constexpr int64_t kCached = 4096;             // rows of b that span more floats evict each other
constexpr int64_t kWorkForThreads = 200'000;  // multiply-adds
constexpr int64_t kTermsForThreads = 30'000;

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

// What is done to each sum, with the same entry of `extra`, before it is stored.
enum Finish { kNothing, kAddThenRelu, kKeepWherePositive, kAddThenTanh, kTimesTanhSlope };

struct Matrix {
  float* data;
  int64_t row_stride, column_stride;

  float& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix from(int64_t row, int64_t column) const {
    return {&at(row, column), row_stride, column_stride};
  }
};

struct Batch {
  int64_t stride;
  Matrix first;

  Matrix operator[](int64_t index) const {
    return {first.data + index * stride, first.row_stride, first.column_stride};
  }
};

// One pass: all rows of a, times at most kDepth by kWidth of b.
struct Panel {
  Matrix a, b, extra, out;
  int64_t depth, width;
  bool adds;  // to what an earlier panel left in the result
  Finish finish;
};

inline Vector load(const float* source, int64_t count) {
  if (count >= kLanes) return *reinterpret_cast<const Vector*>(source);
  Vector part = {};
  std::memcpy(&part, source, count * sizeof(float));
  return part;
}

inline void store(float* target, Vector values, int64_t count) {
  if (count >= kLanes)
    *reinterpret_cast<Vector*>(target) = values;
  else  // a call of memcpy would take longer than a narrow tile's sums
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes - 1; ++lane) {
      if (lane >= count) break;
      target[lane] = values[lane];
    }
}

// tanh(x) = m / (m + 2), where m = exp(2x) - 1 = 2^n (exp(r) - 1) + 2^n - 1 for a small r.
// It is within three units in the last place, also near 0. A NaN stays.
inline Vector tanh(Vector x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has a whole number in its lowest bits
  x = x > 10 ? 10 : x, x = x < -10 ? -10 : x;
  const Vector shifted = x * float(2 / M_LN2) + kRounder, n = shifted - kRounder;
  const Vector r = 2 * x - n * float(M_LN2);
  const Vector power = (Vector)(((Integers)shifted + 127) << 23);
  Vector series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) series = series * r + term;
  const Vector m = power * (series * (r * r) + r) + (power - 1);
  return m / (m + 2);
}

// A pass of its own, while the rows are in the cache. In a tile it would run out of registers.
void add_then_tanh(Matrix out, Matrix extra, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    float *sums = &out.at(row, 0), *biases = &extra.at(row, 0);
    const auto finish = [=](int64_t i, int64_t count) {
      store(sums + i, tanh(load(sums + i, count) + load(biases + i, count)), count);
    };
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) finish(i, kLanes);
    if (i < columns) finish(i, columns - i);
  }
}

// With `is_whole`, the panel is kWidth wide, which spares each vector a test.
template <int rows, int vectors, bool is_whole>
inline void multiply_tile(const Panel& panel, int64_t first_row) {
  const Matrix a = panel.a.from(first_row, 0), b = panel.b;
  const Matrix extra = panel.extra.from(first_row, 0), out = panel.out.from(first_row, 0);
  Vector sums[rows][vectors] = {};
  for (int64_t k = 0; k < panel.depth; ++k) {
    auto* b_row = reinterpret_cast<const Vector*>(&b.at(k, 0));
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[row][v] += a.at(row, k) * b_row[v];
  }
  // Only the last vector can be partial.
  const int64_t last = is_whole ? kLanes : panel.width - (vectors - 1) * kLanes;
  const auto combine = [&](const Matrix& other, auto function) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v)
        function(sums[row][v], &other.at(row, 0) + v * kLanes, v + 1 < vectors ? kLanes : last);
  };
  const auto update = [&](const Matrix& other, auto function) __attribute__((always_inline)) {
    combine(other, [=](Vector& sum, float* at, int64_t n) { sum = function(sum, load(at, n)); });
  };
  if (panel.adds) update(out, [](Vector sum, Vector x) { return sum + x; });
  if (panel.finish == kAddThenRelu)  // a NaN stays
    update(extra, [](Vector sum, Vector x) { return sum + x < 0 ? 0 : sum + x; });
  else if (panel.finish == kKeepWherePositive)
    update(extra, [](Vector sum, Vector x) { return x <= 0 ? 0 : sum; });
  else if (panel.finish == kTimesTanhSlope)
    update(extra, [](Vector sum, Vector x) { return sum * (1 - x * x); });
  combine(out, [](Vector sum, float* at, int64_t count) { store(at, sum, count); });
}

template <int vectors, bool is_whole>
void multiply_panel(const Panel panel, int64_t rows) {
  if constexpr (vectors > 1)
    if (panel.width <= (vectors - 1) * kLanes)
      return multiply_panel<vectors - 1, false>(panel, rows);
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, vectors, is_whole>(panel, row);
  if constexpr (is_whole) {
    if (row + 4 <= rows) multiply_tile<4, vectors, true>(panel, row), row += 4;
    if (row + 2 <= rows) multiply_tile<2, vectors, true>(panel, row), row += 2;
  }
  for (; row < rows; ++row) multiply_tile<1, vectors, is_whole>(panel, row);
}

void multiply(Matrix a, Matrix b, Matrix extra, Matrix out, Finish finish, int64_t rows,
              int64_t depth, int64_t columns) {
  alignas(64) float packed[kDepth][kWidth];
  for (int64_t k = 0; k == 0 || k < depth; k += kDepth)  // a depth of 0 gives zeros
    for (int64_t column = 0; column < columns; column += kWidth) {
      Panel panel{a.from(0, k), b.from(k, column), extra.from(0, column), out.from(0, column),
                  std::min(kDepth, depth - k), std::min<int64_t>(kWidth, columns - column),
                  k > 0, k + kDepth >= depth && finish != kAddThenTanh ? finish : kNothing};
      if (b.column_stride != 1 || panel.width % kLanes) {  // tiles read b in whole vectors
        for (int64_t row = 0; row < panel.depth; ++row) {
          std::memset(packed[row], 0, sizeof packed[row]);
          for (int64_t i = 0; i < panel.width; ++i) packed[row][i] = panel.b.at(row, i);
        }
        panel.b = {packed[0], kWidth, 1};
      } else if (panel.width == kWidth && panel.depth * b.row_stride > kCached && rows > 4 * kRows) {
        for (int64_t row = 0; row < panel.depth; ++row)
          std::memcpy(packed[row], &panel.b.at(row, 0), sizeof packed[row]);
        panel.b = {packed[0], kWidth, 1};
      }
      if (panel.width == kWidth)
        multiply_panel<kVectors, true>(panel, rows);
      else
        multiply_panel<kVectors, false>(panel, rows);
    }
  if (finish == kAddThenTanh) add_then_tanh(out, extra, rows, columns);
}

// Threads share the rows as Inductor's own loops do, so each finds its rows in its own cache.
template <typename Work>
void share_rows(int64_t rows, int64_t threads, const Work& work) {
  if (threads == 1) return work(0, rows);
#pragma omp parallel for num_threads(std::min(threads, most_threads)) schedule(static)
  for (int64_t share = 0; share < threads; ++share)
    work(rows * share / threads, rows * (share + 1) / threads);
}

// Calls `work` with where each vector starts, and how many of its lanes exist.
template <typename Work>
void for_each_vector(int64_t size, int64_t threads, const Work& work) {
  share_rows(size / kLanes, threads, [&work](int64_t first, int64_t end) {
    const Work own = work;  // a copy, which no store can alias
    for (int64_t i = first; i < end; ++i) own(i * kLanes, kLanes);
  });
  if (size % kLanes) work(size - size % kLanes, size % kLanes);
}

Vector root(Vector values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = std::sqrt(values[lane]);
  return values;
}

// A weight, with its state in torch's Adam.
struct Weight {
  float *values, *count, *first, *second;
  int64_t size, clip_group, group;
  enum : int64_t { kNoDecay, kL2, kDecoupled } decay;
};

struct Settings {
  double rate, beta1, beta2, eps, decay;
};

// What a step is given that is the same for all weights.
struct Numbers {
  double tau, max_norm;
  Settings groups[];
};

struct Target {
  float *values, *source;
  int64_t size;
};

double sum_of_squares(const float* values, int64_t size, int64_t threads) {
  constexpr int64_t kBlock = 1024;  // few enough to add up in single precision
  std::vector<double> sums(threads);
  share_rows(threads, threads, [&](int64_t share, int64_t) {
    const int64_t end = size * (share + 1) / threads;
    for (int64_t start = size * share / threads; start < end; start += kBlock) {
      const int64_t stop = std::min(end, start + kBlock);
      float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4 * kLanes)
      for (int64_t i = start; i < stop; ++i) sum += values[i] * values[i];
      sums[share] += sum;
    }
  });
  for (int64_t share = 1; share < threads; ++share) sums[0] += sums[share];
  return sums[0];
}

void step(const Weight& weight, const float* gradients, float scale, const Settings& settings,
          int64_t threads) {
  const double count = *weight.count += 1;
  const float step_size = settings.rate / (1 - std::pow(settings.beta1, count));
  const float unbias = 1 / std::sqrt(1 - std::pow(settings.beta2, count)), eps = settings.eps;
  const float first_rate = 1 - settings.beta1, second_rate = 1 - settings.beta2;
  const float l2 = weight.decay == Weight::kL2 ? settings.decay : 0;
  const float shrink = weight.decay == Weight::kDecoupled ? 1 - settings.rate * settings.decay : 1;
  for_each_vector(weight.size, threads, [=](int64_t i, int64_t count) {
    const Vector values = load(weight.values + i, count);
    const Vector gradient = load(gradients + i, count) * scale + l2 * values;
    Vector mean = load(weight.first + i, count), square = load(weight.second + i, count);
    mean += first_rate * (gradient - mean);
    square += second_rate * (gradient * gradient - square);
    store(weight.first + i, mean, count), store(weight.second + i, square, count);
    const Vector change = step_size * mean / (root(square) * unbias + eps);
    store(weight.values + i, values * shrink - change, count);
  });
}

// As torch's lerp, which is exact at both ends.
void follow(const Target& target, float tau, int64_t threads) {
  for_each_vector(target.size, threads, [=](int64_t i, int64_t count) {
    const Vector old = load(target.values + i, count), goal = load(target.source + i, count);
    const Vector moved = tau < 0.5f ? old + tau * (goal - old) : goal - (1 - tau) * (goal - old);
    store(target.values + i, moved, count);
  });
}

using Kernel = void (*)(const int64_t*);

}  // namespace

struct Product {
  Batch a, b, extra, out;
  int64_t count, rows, depth, columns, finish, threads;
};

extern "C" void product(const Product& p) {
  const auto multiply_rows = [&](int64_t first, int64_t end) {
    while (first < end) {
      const int64_t i = first / p.rows, row = first % p.rows;
      const int64_t rows = std::min(p.rows - row, end - first);
      multiply(p.a[i].from(row, 0), p.b[i], p.extra[i].from(row, 0), p.out[i].from(row, 0),
               Finish(p.finish), rows, p.depth, p.columns);
      first += rows;
    }
  };
  const int64_t rows = p.count * p.rows;
  share_rows(rows, rows * p.depth * p.columns < kWorkForThreads ? 1 : p.threads, multiply_rows);
}

struct Reduction {
  Matrix terms;
  const int64_t* places;
  int64_t place_stride;
  float* out;
  int64_t count, width, rows, takes_maximum, threads;
};

extern "C" void reduce_rows(const Reduction& r) {
  const auto place = [&](int64_t i) { return r.places[i * r.place_stride]; };
  const int64_t width = r.width;
  for (int64_t i = 0; i < r.count; ++i)
    if (place(i) < 0 || place(i) >= r.rows) throw std::out_of_range("an index is out of range");

  // One thread takes all the terms of a row, in their order, so that rounding never varies.
  const auto reduce = [&](float start, auto combine) {
    share_rows(r.rows, r.count * width < kTermsForThreads ? 1 : r.threads, [&](auto first, auto end) {
      std::fill(r.out + first * width, r.out + end * width, start);
      for (int64_t i = 0; i < r.count; ++i) {
        if (place(i) < first || place(i) >= end) continue;
        float* row = r.out + place(i) * width;
        const Matrix term = r.terms.from(i, 0);
        if (term.column_stride == 1) {
#pragma omp simd
          for (int64_t k = 0; k < width; ++k) row[k] = combine(row[k], term.data[k]);
        } else {
          for (int64_t k = 0; k < width; ++k) row[k] = combine(row[k], term.at(0, k));
        }
      }
    });
  };
  if (r.takes_maximum)
    reduce(-INFINITY, [](float a, float b) { return (b > a) | (b != b) ? b : a; });  // a NaN stays
  else
    reduce(0, [](float a, float b) { return a + b; });
}

struct Update {
  int64_t index;
  const float *terms, *gradients;
  const double* numbers;
  int64_t numbers_width;
  float* table;
  int64_t table_width, threads, weight_count, target_count;
  Weight weights[];  // and after them, the targets
};

extern "C" void adam(const Update& u) {
  const auto& numbers = *reinterpret_cast<const Numbers*>(u.numbers + u.index * u.numbers_width);
  const auto threads = [&](int64_t size) { return size < kTermsForThreads ? 1 : u.threads; };
  const auto for_each_weight = [&](auto work) {
    const float* gradients = u.gradients;
    for (int64_t i = 0; i < u.weight_count; gradients += u.weights[i++].size)
      work(u.weights[i], gradients);
  };
  int64_t groups = 1;
  for_each_weight([&](auto& weight, auto) { groups = std::max(groups, weight.clip_group + 1); });
  std::vector<double> squares(groups);
  double total = 0;
  for_each_weight([&](auto& weight, auto gradients) {
    const double sum = sum_of_squares(gradients, weight.size, threads(weight.size));
    squares[weight.clip_group] += sum, total += sum;
  });
  float* row = u.table + u.index * u.table_width;
  std::copy_n(u.terms, u.table_width - 1, row);
  if (std::isfinite(row[u.table_width - 1] = std::sqrt(total)))
    for_each_weight([&](auto& weight, auto gradients) {
      const double scale = numbers.max_norm / (std::sqrt(squares[weight.clip_group]) + 1e-6);
      step(weight, gradients, std::min(scale, 1.0), numbers.groups[weight.group],
           threads(weight.size));
    });
  const auto* targets = reinterpret_cast<const Target*>(u.weights + u.weight_count);
  for (int64_t i = 0; numbers.tau && i < u.target_count; ++i)
    follow(targets[i], numbers.tau, threads(targets[i].size));
}

// Returns the text of an error, or null. An exception must not reach Python's C code.
extern "C" const char* run_one(Kernel kernel, const int64_t* words) {
  thread_local std::string message;
  try {
    kernel(words);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Plays a tape, after moving each of its words on by `index` strides.
extern "C" const char* run(const int64_t* words, const int64_t* strides, int64_t length,
                           int64_t index) {
  for (int64_t start = 0; start < length; start += 2 + words[start + 1]) {
    int64_t arguments[words[start + 1]];
    for (int64_t i = 0; i < words[start + 1]; ++i)
      arguments[i] = words[start + 2 + i] + index * strides[start + 2 + i];
    if (const char* error = run_one(Kernel(words[start]), arguments)) return error;
  }
  return nullptr;
}
