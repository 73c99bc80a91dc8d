// Turns an XLA call into a kernel's parameters, by reading the kernel's signature.
// Python has already checked the shapes against each other; kernels check index values.
#pragma once

#include <pybind11/pybind11.h>
#include <xla/ffi/api/ffi.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>

#include "common/array.h"

namespace jax_spec {

namespace ffi = xla::ffi;

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results,
       std::optional<ffi::Dictionary> attributes = {})
      : operands_(operands), results_(results), attributes_(attributes) {}

  // Braces evaluate left to right, so each parameter takes the next operand or result.
  template <class... Parameters>
  std::tuple<Parameters...> parameters() {
    return {next(Parameters{})...};
  }

  ffi::AnyBuffer result() {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    if (!buffer.has_value()) throw std::invalid_argument("too few results");
    return **buffer;
  }

 private:
  // A plain number is a scalar operand, or an attribute where the host cannot read operands.
  template <class T>
  T next(T) {
    using Number = std::conditional_t<std::is_enum_v<T>, int32_t, T>;
    if (!attributes_) return T(next(In<Number, 0>{})());
    auto number = attributes_->get<Number>("static" + std::to_string(next_attribute_++));
    if (!number.has_value()) throw std::invalid_argument(number.error().message());
    return T(*number);
  }

  template <class T, int Rank>
  Array<T, Rank> next(Array<T, Rank> array) {
    const ffi::AnyBuffer buffer = std::is_const_v<T> ? operand() : result();
    if (buffer.element_type() == ffi::U8) return array;  // stands for None
    if (buffer.dimensions().size() != Rank)
      throw std::invalid_argument("a buffer has the wrong rank");
    if (!holds<std::remove_const_t<T>>(buffer.element_type())) {
      throw std::invalid_argument("a buffer has the wrong dtype");
    }
    if (buffer.element_count() > 0) array.data = static_cast<T*>(buffer.untyped_data());
    for (int axis = 0; axis < Rank; ++axis) array.shape[axis] = buffer.dimensions()[axis];
    array.dtype = tag(buffer.element_type());
    return array;
  }

  ffi::AnyBuffer operand() {
    auto buffer = operands_.get<ffi::AnyBuffer>(next_operand_++);
    if (!buffer.has_value()) throw std::invalid_argument("too few operands");
    return *buffer;
  }

  static Dtype tag(ffi::DataType type) {
    return type == ffi::F32    ? Dtype::kF32
           : type == ffi::F16  ? Dtype::kF16
           : type == ffi::BF16 ? Dtype::kBF16
           : type == ffi::S8   ? Dtype::kI8
           : type == ffi::U32  ? Dtype::kU32
                               : Dtype::kOther;
  }

  template <class T>
  static bool holds(ffi::DataType type) {
    if constexpr (std::is_void_v<T>) {
      return tag(type) != Dtype::kOther;
    } else {
      return type == ffi::DataType(ffi::internal::NativeTypeToCApiDataType<T>());
    }
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  std::optional<ffi::Dictionary> attributes_;
  size_t next_operand_ = 0, next_result_ = 0, next_attribute_ = 0;
};

// An exception that reached XLA would lose its message.
template <class Body>
ffi::Error report_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

inline pybind11::capsule capsule(XLA_FFI_Handler* handler) {
  return pybind11::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace jax_spec
