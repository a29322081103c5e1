// Plain arrays that take the place of a call's other arguments, so that the lane can serve it.
#pragma once

#include "engine/python/lane.h"

namespace mpicoll {

// The contiguous double of a short strided array, for which one more copy costs less than Python.
class Double {
  public:
    // Each gives the double, or the argument itself if that needs none or cannot have one.
    PyObject* of_input(PyObject* x) { return is_strided(x) ? make(x, false) : x; }
    PyObject* of_output(PyObject* out) { return is_strided(out) ? make(out, true) : out; }

    // If `result` is the double, or a new pair that starts with it, fills the original from the
    // double and puts it in its place.
    Owned resolve(Owned result) const {
        return result && array_ ? replace_in(std::move(result)) : std::move(result);
    }

  private:
    static bool is_strided(PyObject* object) {
        return object && PyArray_CheckExact(object) &&
               !PyArray_IS_C_CONTIGUOUS(reinterpret_cast<PyArrayObject*>(object));
    }
    PyObject* make(PyObject* original, bool output);
    Owned replace_in(Owned result) const;

    PyArrayObject* original_ = nullptr;
    Owned array_;
};

// Numbered as in _collectives/values.py.
enum class Kind : std::int8_t { array, numpy_scalar, python_scalar };

// A plain array, or a scalar as a 0-d one.
struct Input : Plain {
    bool read(PyObject* object) { return object && (Plain::read(object) || box(object)); }
    // Lets a scalar or a 0-d array count as one row.
    void make_row();

    Kind kind = Kind::array;

  private:
    bool box(PyObject* scalar);

    Owned box_;
};

// The array, or its one element as this kind of scalar.
Owned as_kind(Owned array, Kind kind);

}  // namespace mpicoll
