// Runs recorded calls of the CPU handlers without XLA: under sanitizers, or on another machine.
//
//   harness CALLS            writes the results of every call to stdout
//   harness CALLS SECONDS    calls them with random operand values for that long
//
// A call is a line "name operands statics results", then for each of those buffers a line
// "dtype bytes rank dimensions..." and its bytes.
#include <algorithm>
#include <chrono>
#include <climits>
#include <cmath>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/handlers.h"

using namespace jax_spec;

struct Buffer {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<char> bytes;  // of the exact size, so that ASan guards both ends
};

struct Recording {
  std::string name;
  size_t operands, statics, results;
  std::vector<Buffer> buffers;
};

struct Call {
  Buffer* buffer;

  template <class... Parameters>
  std::tuple<Parameters...> parameters() {
    return {next(Parameters{})...};
  }

  template <class T>
  T next(T) {
    return *reinterpret_cast<T*>(buffer++->bytes.data());
  }

  template <class T, int Rank>
  Array<T, Rank> next(Array<T, Rank> array) {
    static const std::map<std::string, Dtype> kTags{{"float32", Dtype::kF32},
                                                    {"float16", Dtype::kF16},
                                                    {"bfloat16", Dtype::kBF16},
                                                    {"int8", Dtype::kI8},
                                                    {"uint32", Dtype::kU32}};
    auto& [dtype, shape, bytes] = *buffer++;
    if (dtype == "uint8") return array;  // stands for None
    array.data = reinterpret_cast<T*>(bytes.data());
    std::ranges::copy(shape, array.shape);
    if (kTags.contains(dtype)) array.dtype = kTags.at(dtype);
    return array;
  }
};

std::vector<Recording> read_calls(std::ifstream file) {
  std::vector<Recording> calls;
  for (Recording call; file >> call.name >> call.operands >> call.statics >> call.results;) {
    call.buffers.resize(call.operands + call.statics + call.results);
    for (auto& [dtype, shape, bytes] : call.buffers) {
      size_t size, rank;
      file >> dtype >> size >> rank;
      shape.resize(rank), bytes.resize(size);
      for (int64_t& extent : shape) file >> extent;
      file.ignore().read(bytes.data(), size);
    }
    calls.push_back(std::move(call));
  }
  return calls;
}

std::mt19937_64 generator(std::random_device{}());

template <class List>
auto& any_of(List&& list) {
  return list[generator() % std::size(list)];
}

// Faults hide at the edges: of the type, and of any axis that a value might index.
int32_t edgy_integer(const Recording& call, int32_t old) {
  const std::vector<int64_t>& shape = any_of(call.buffers).shape;
  const int64_t extent = shape.empty() ? 0 : any_of(shape), near = generator() % 5 - 2;
  const int64_t choices[] = {near,
                             old + near,
                             extent + near,
                             16 * extent + near,
                             -extent,
                             INT_MIN + 2 + near,
                             INT_MAX - 2 + near,
                             int64_t(generator() % (16 * extent + 1)),
                             int64_t(generator() % (extent + 1)),
                             int64_t(generator())};
  return any_of(choices);
}

float edgy_float(float old) {
  const float choices[] = {0,    -0.0f, 1,     -1,    NAN,  INFINITY,   -INFINITY,
                           3e38, -3e38, 1e-38, 1e-44, -old, old * 1e9f, 1 - 6e-8f};
  return any_of(choices);
}

// Changes one element, a run of them or all. Shapes stay, since Python has checked those.
void mutate(const Recording& call, Buffer& buffer) {
  auto change = [&]<class T>(std::function<T(T)> value) {
    T* elements = reinterpret_cast<T*>(buffer.bytes.data());
    const size_t size = buffer.bytes.size() / sizeof(T), lengths[] = {1, 1, 1, 7, 100, size};
    if (!size) return;
    const size_t length = std::min(any_of(lengths), size),
                 first = generator() % (size - length + 1);
    const bool alike = length > 1000 || generator() % 2;
    for (size_t i = first; i < first + length; ++i) {
      elements[i] = alike && i > first ? elements[first] : value(elements[i]);
    }
  };
  if (buffer.dtype == "int32") {
    change(std::function([&](int32_t old) { return edgy_integer(call, old); }));
  } else if (buffer.dtype == "float32") {
    change(std::function(edgy_float));
  } else {
    change(std::function(
        [&](char) -> char { return generator() & (buffer.dtype == "bool" ? 1 : 255); }));
  }
}

int main(int count, char** arguments) {
  std::map<std::string, std::function<void(Call)>> handlers;
  for_each_handler([&]<auto kernel>(const char* name) {
    handlers[name] = [](Call call) { run(kernel, INSTRUCTION_SET::kKernels, call); };
  });
  std::vector<Recording> calls = read_calls(std::ifstream(arguments[1], std::ios::binary));
  if (count == 2) {
    for (Recording& call : calls) {
      handlers.at(call.name)({call.buffers.data()});
      for (size_t i = call.operands + call.statics; i < call.buffers.size(); ++i) {
        std::cout.write(call.buffers[i].bytes.data(), call.buffers[i].bytes.size());
      }
    }
    return 0;
  }

  using Clock = std::chrono::steady_clock;
  int64_t made = 0, refused = 0;
  for (const auto end = Clock::now() + std::chrono::seconds(std::stoi(arguments[2]));
       Clock::now() < end;) {
    // Each recording gets the same time, so that the quick ones run more often.
    for (const Recording& original : calls) {
      for (const auto next = Clock::now() + std::chrono::milliseconds(10); Clock::now() < next;
           ++made) {
        Recording call = original;
        for (int left = generator() % 6; left >= 0; --left) {
          const size_t operand = generator() % call.operands;
          mutate(call, call.buffers[operand]);
          // A result that is updated in place starts as its operand.
          if (Buffer& result =
                  call.buffers[call.operands + call.statics + std::min(operand, call.results - 1)];
              result.bytes == original.buffers[operand].bytes) {
            result.bytes = call.buffers[operand].bytes;
          }
        }
        try {
          handlers.at(call.name)({call.buffers.data()});
        } catch (const std::invalid_argument&) {
          ++refused;
        }
      }
    }
  }
  std::cout << made << " calls, " << refused << " refused\n";
}
