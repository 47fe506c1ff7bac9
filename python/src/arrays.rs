//! NumPy arrays in and out, without copying.

use std::ptr::null_mut;

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tensorlift::runtime::{Buffer, TensorInfo};
use tensorlift::{DType, Input};

/// An input or an output, as Python sees it.
pub struct Port {
    pub name: Py<PyString>,
    dtype: DType,
    /// Its items are as large as those of `dtype`.
    numpy_dtype: Py<PyArrayDescr>,
}

/// Keeps an output's elements for as long as an array refers to them.
#[pyclass(frozen, module = "tensorlift._native")]
struct Memory {
    _buffer: Buffer,
}

/// The name of a tensor's element type, as `tensorlift._arrays` knows it.
pub fn element_name(tensor: &TensorInfo) -> &str {
    tensor.encoding.as_deref().unwrap_or(tensor.dtype.name())
}

fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("tensorlift._arrays")?.getattr(name)
}

impl Port {
    pub fn new(py: Python<'_>, tensor: &TensorInfo) -> PyResult<Port> {
        let numpy_dtype = helper(py, "numpy_dtype")?.call1((element_name(tensor),))?;
        let numpy_dtype = numpy_dtype.cast_into::<PyArrayDescr>()?;
        assert_eq!(numpy_dtype.itemsize(), tensor.dtype.size());
        Ok(Port {
            name: PyString::intern(py, &tensor.name).unbind(),
            dtype: tensor.dtype,
            numpy_dtype: numpy_dtype.unbind(),
        })
    }

    fn fits(&self, array: &Bound<'_, PyUntypedArray>) -> bool {
        array.is_c_contiguous() && array.dtype().is_equiv_to(self.numpy_dtype.bind(array.py()))
    }

    /// `value` itself if it is a row-major array of this port's type, and otherwise such a copy.
    pub fn accept<'py>(&self, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
        if let Ok(array) = value.cast::<PyUntypedArray>()
            && self.fits(array)
        {
            return Ok(array.clone());
        }
        let converted =
            helper(value.py(), "convert")?.call1((value, &self.name, &self.numpy_dtype))?;
        let array = converted.cast_into()?;
        assert!(self.fits(&array));
        Ok(array)
    }

    /// # Safety
    ///
    /// `array` came from this port's [`Port::accept`], and no Python code has run on it since.
    pub unsafe fn borrow<'a>(&self, array: &'a Bound<'_, PyUntypedArray>) -> Input<'a> {
        // SAFETY: the array is row-major, its items are of this size, and it outlives the input.
        unsafe {
            let data = (*array.as_array_ptr()).fields.data;
            Input::from_raw(self.dtype, array.shape(), data.cast())
        }
    }

    /// A writable array that takes over `buffer`.
    ///
    /// # Safety
    ///
    /// `buffer` holds as many of this port's elements as `shape` has.
    pub unsafe fn present<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        mut buffer: Buffer,
    ) -> PyResult<Bound<'py, PyAny>> {
        let data = buffer.as_mut_ptr();
        let owner = Bound::new(py, Memory { _buffer: buffer })?;
        // SAFETY: NumPy takes the references to the dtype and the owner, and only reads the
        // extents, which fit an `isize`. The owner keeps `data` alive for as long as the array.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                self.numpy_dtype.clone_ref(py).into_ptr().cast(),
                shape.len() as _,
                shape.as_ptr().cast_mut().cast(),
                null_mut(),
                data.cast(),
                NPY_ARRAY_WRITEABLE,
                null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) != 0
            {
                return Err(PyErr::fetch(py));
            }
            Ok(array)
        }
    }
}
