// Float32 kernels for a compiled graph. products.py and scatters.py say why, and how they are called.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

// A tile of the result stays in registers: kRows rows of up to kVectors vectors.
#ifdef __AVX512F__
constexpr int kLanes = 16, kVectors = 4;
#else
constexpr int kLanes = 8, kVectors = 2;
#endif
constexpr int kRows = 6, kWidth = kLanes * kVectors;
constexpr int64_t kDepth = 256;               // of a panel of b, which then stays in the cache
constexpr int64_t kWorkForThreads = 200'000;  // multiply-adds
constexpr int64_t kTermsForThreads = 30'000;

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// What is done to each sum, with the same entry of `extra`, before it is stored.
enum Finish { kNothing = 0, kAddThenRelu = 1, kKeepWherePositive = 2 };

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

// A tensor of up to three axes, as a batch of matrices. One of length 1 is broadcast.
struct Batch {
  Matrix first;
  int64_t count, rows, columns, stride;
  bool has_batch_axis;

  explicit Batch(AtenTensorHandle tensor) {
    int64_t axes, *sizes, *strides;
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&first.data));
    aoti_torch_get_dim(tensor, &axes);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    has_batch_axis = axes == 3;
    const auto read = [&](int64_t axis, int64_t& size, int64_t& step) {
      size = axis < 0 ? 1 : sizes[axis], step = size == 1 ? 0 : strides[axis];
    };
    read(axes - 3, count, stride);
    read(axes - 2, rows, first.row_stride);
    columns = sizes[axes - 1], first.column_stride = strides[axes - 1];
  }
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

Vector load(const float* source, int64_t count) {
  if (count >= kLanes) return *reinterpret_cast<const Vector*>(source);
  Vector part = {};
  std::memcpy(&part, source, count * sizeof(float));
  return part;
}

void store(float* target, Vector values, int64_t count) {
  if (count >= kLanes)
    *reinterpret_cast<Vector*>(target) = values;
  else
    std::memcpy(target, &values, count * sizeof(float));
}

template <int rows, int vectors>
void multiply_tile(const Panel& panel, int64_t first_row) {
  const Matrix a = panel.a.from(first_row, 0), b = panel.b;
  Vector sums[rows][vectors] = {};
  for (int64_t k = 0; k < panel.depth; ++k) {
    auto* b_row = reinterpret_cast<const Vector*>(&b.at(k, 0));
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[row][v] += a.at(row, k) * b_row[v];
  }
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      // Only the last vector can be partial, and the compiler sees that.
      const int64_t column = v * kLanes, count = v + 1 < vectors ? kLanes : panel.width - column;
      float* target = &panel.out.at(first_row + row, 0) + column;
      Vector sum = sums[row][v];
      if (panel.adds) sum += load(target, count);
      if (panel.finish != kNothing) {
        const Vector extra = load(&panel.extra.at(first_row + row, 0) + column, count);
        if (panel.finish == kAddThenRelu)
          sum = sum + extra < 0 ? 0 : sum + extra;  // a NaN stays
        else
          sum = extra <= 0 ? 0 : sum;
      }
      store(target, sum, count);
    }
}

template <int vectors>
void multiply_panel(const Panel& panel, int64_t rows) {
  if constexpr (vectors > 1)
    if (panel.width <= (vectors - 1) * kLanes) return multiply_panel<vectors - 1>(panel, rows);
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, vectors>(panel, row);
  for (; row + 2 <= rows; row += 2) multiply_tile<2, vectors>(panel, row);
  if (row < rows) multiply_tile<1, vectors>(panel, row);
}

void multiply(Matrix a, Matrix b, Matrix extra, Matrix out, Finish finish, int64_t rows,
              int64_t depth, int64_t columns) {
  alignas(64) float packed[kDepth][kWidth];
  for (int64_t k = 0; k == 0 || k < depth; k += kDepth)  // a depth of 0 gives zeros
    for (int64_t column = 0; column < columns; column += kWidth) {
      Panel panel{a.from(0, k), b.from(k, column), extra.from(0, column), out.from(0, column),
                  std::min(kDepth, depth - k), std::min<int64_t>(kWidth, columns - column),
                  k > 0, k + kDepth >= depth ? finish : kNothing};
      if (b.column_stride != 1 || panel.width % kLanes) {  // tiles read b in whole vectors
        for (int64_t row = 0; row < panel.depth; ++row) {
          std::memset(packed[row], 0, sizeof packed[row]);
          for (int64_t i = 0; i < panel.width; ++i) packed[row][i] = panel.b.at(row, i);
        }
        panel.b = {packed[0], kWidth, 1};
      }
      multiply_panel<kVectors>(panel, rows);
    }
}

AOTITorchError allocate(int64_t axes, const int64_t* sizes, const int64_t* strides,
                        AtenTensorHandle* result) {
  return aoti_torch_empty_strided(axes, sizes, strides, aoti_torch_dtype_float32(),
                                  aoti_torch_device_type_cpu(), 0, result);
}

// Threads share the rows as Inductor's own loops do, so each finds its rows in its own cache.
template <typename Work>
void share_rows(int64_t rows, int64_t threads, const Work& work) {
  if (threads == 1) return work(0, rows);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t share = 0; share < threads; ++share)
    work(rows * share / threads, rows * (share + 1) / threads);
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle left, AtenTensorHandle right,
                                                 AtenTensorHandle extras, int64_t finish,
                                                 int64_t threads, AtenTensorHandle* result) {
  const Batch a(left), b(right);
  if (a.count != b.count || a.columns != b.rows) return AOTI_TORCH_FAILURE;
  const int64_t sizes[] = {a.count, a.rows, b.columns};
  const int64_t strides[] = {a.rows * b.columns, b.columns, 1}, skip = !a.has_batch_axis;
  if (allocate(3 - skip, sizes + skip, strides + skip, result)) return AOTI_TORCH_FAILURE;
  const Batch out(*result), extra = finish == kNothing ? out : Batch(extras);
  if (b.columns > 1 && extra.first.column_stride != 1) return AOTI_TORCH_FAILURE;

  const auto multiply_rows = [&](int64_t first, int64_t end) {
    while (first < end) {
      const int64_t i = first / a.rows, row = first % a.rows;
      const int64_t rows = std::min(a.rows - row, end - first);
      multiply(a[i].from(row, 0), b[i], extra[i].from(row, 0), out[i].from(row, 0), Finish(finish),
               rows, a.columns, b.columns);
      first += rows;
    }
  };
  const int64_t rows = a.count * a.rows;
  share_rows(rows, rows * a.columns * b.columns < kWorkForThreads ? 1 : threads, multiply_rows);
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_reduce_rows(AtenTensorHandle terms,
                                                     AtenTensorHandle places, int64_t rows,
                                                     int64_t takes_maximum, int64_t threads,
                                                     AtenTensorHandle* result) {
  const Batch source(terms), index(places);
  const int64_t* first_place = reinterpret_cast<const int64_t*>(index.first.data);
  const auto place = [&](int64_t i) { return first_place[i * index.first.column_stride]; };
  const int64_t width = source.columns, sizes[] = {rows, width}, strides[] = {width, 1};
  if (index.columns != source.rows) return AOTI_TORCH_FAILURE;
  for (int64_t i = 0; i < source.rows; ++i)
    if (place(i) < 0 || place(i) >= rows) return AOTI_TORCH_FAILURE;
  if (allocate(2, sizes, strides, result)) return AOTI_TORCH_FAILURE;
  float* out = Batch(*result).first.data;

  // One thread takes all the terms of a row, in their order, so that rounding never varies.
  const auto reduce = [&](float start, auto combine) {
    share_rows(rows, source.rows * width < kTermsForThreads ? 1 : threads, [&](auto first, auto end) {
      std::fill(out + first * width, out + end * width, start);
      for (int64_t i = 0; i < source.rows; ++i) {
        if (place(i) < first || place(i) >= end) continue;
        float* row = out + place(i) * width;
        const Matrix term = source.first.from(i, 0);
        if (term.column_stride == 1) {
#pragma omp simd
          for (int64_t k = 0; k < width; ++k) row[k] = combine(row[k], term.data[k]);
        } else {
          for (int64_t k = 0; k < width; ++k) row[k] = combine(row[k], term.at(0, k));
        }
      }
    });
  };
  if (takes_maximum)
    reduce(-INFINITY, [](float a, float b) { return (b > a) | (b != b) ? b : a; });  // a NaN stays
  else
    reduce(0, [](float a, float b) { return a + b; });
  return AOTI_TORCH_SUCCESS;
}
