//! Host arrays.
#![forbid(unsafe_code)]

use ndarray::{Array2, Ix1, Ix2, array};
use tensorlift_array::{Array, ArrayError, Complex32, DType};

fn matrix() -> Array {
    Array::new(&[2, 3], vec![1, 2, 3, 4, 5, 6]).unwrap()
}

#[test]
fn it_describes_itself() {
    let matrix = matrix();
    assert_eq!(
        (matrix.dtype(), matrix.rank(), matrix.size()),
        (DType::I32, 2, 6)
    );
    assert_eq!(
        (matrix.shape(), &matrix.strides()[..]),
        (&[2, 3][..], &[3, 1][..])
    );
}

#[test]
fn access_is_checked() {
    let matrix = matrix();
    assert_eq!(matrix.get(&[1, 0]), Ok(4));
    assert_eq!(
        matrix.view_as::<i32, Ix2>().unwrap(),
        array![[1, 2, 3], [4, 5, 6]]
    );
    for coordinates in [&[0, 3][..], &[1]] {
        assert!(matches!(
            matrix.get::<i32>(coordinates),
            Err(ArrayError::Coordinates { .. })
        ));
    }
    assert!(matches!(
        matrix.get::<f32>(&[0, 0]),
        Err(ArrayError::DType { .. })
    ));
    assert_eq!(
        matrix.view_as::<i32, Ix1>(),
        Err(ArrayError::Rank {
            expected: 1,
            found: 2
        })
    );
    assert!(matches!(
        Array::new(&[2], vec![1]),
        Err(ArrayError::Size { .. })
    ));
}

#[test]
fn storage_is_shared_with_ndarray_and_reshapes() {
    let mut buffer = Array2::<f32>::zeros((2, 2));
    buffer[[1, 0]] = 7.0;
    let address = buffer.as_ptr();
    let flat = Array::from(buffer).reshape(&[4]).unwrap();
    assert_eq!(flat.values::<f32>().unwrap().as_ptr(), address);
    assert_eq!(
        flat.view_as::<f32, Ix1>().unwrap().into_owned(),
        array![0.0, 0.0, 7.0, 0.0]
    );
}

#[test]
fn it_prints_in_brackets() {
    assert_eq!(matrix().to_string(), "[[1, 2, 3],\n [4, 5, 6]]");
    assert_eq!(
        format!("{:#.1}", Array::scalar(0.26)),
        "dtype f64, rank 0, shape []\n0.3"
    );
    let long = Array::new(&[1000], (0..1000).collect()).unwrap();
    assert!(format!("{long:#}").ends_with("[0, 1, 2, 3, 4, ..., 995, 996, 997, 998, 999]"));
}

#[test]
fn a_summary_lists_forty_elements() {
    let ones = Array::new(&[41], vec![1u8; 41]).unwrap();
    assert_eq!(
        ones.summary("x"),
        format!(
            "x: shape [41], sum 41.000000, values [{}...]",
            "1, ".repeat(40)
        )
    );
    let complex = Array::scalar(Complex32::new(1.0, -2.0));
    assert_eq!(
        complex.summary("z"),
        "z: shape [], sum 1.000000-2.000000i, values [1-2i]"
    );
}
