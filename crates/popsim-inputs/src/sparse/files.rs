//! Sparse matrices as people save them: Matrix Market, plain or packed with gzip; SciPy's `.npz`; and a dense array.
//!
//! `npyz` can read SciPy's files too, but only with a second `zip` crate, and without the checks of [`numpy`].

use std::io::Read;

use flate2::read::MultiGzDecoder;
use popart_ir::Array;
use popart_ir::ndarray::{ArrayD, Ix2};
use poplar_sim::{Error, Result, ensure};
use popsparse::SparseMatrix;

use crate::numpy;

const GZIP_SIGNATURE: &[u8] = b"\x1f\x8b";
/// The most text that a packed file may hold.
const MAX_UNPACKED_BYTES: u64 = 1 << 31;
const SCIPY: &str = "SciPy's matrix";

type Entries = Vec<([usize; 2], f32)>;

/// The kind of file is known by its contents.
pub(super) fn read(bytes: &[u8]) -> Result<SparseMatrix> {
    let unreadable = |error: numpy::Error| Error::invalid("NumPy's file", error);
    if bytes.starts_with(numpy::NPY_SIGNATURE) {
        return of_dense(&numpy::read_npy(bytes).map_err(unreadable)?);
    }
    if bytes.starts_with(numpy::NPZ_SIGNATURE) {
        let arrays = numpy::read_npz(bytes, |name| name != "format").map_err(unreadable)?;
        return match (numpy::read_label(bytes, "format").map_err(unreadable)?, &arrays[..]) {
            (Some(format), _) => Scipy(arrays).matrix(&format),
            (None, [(_, only)]) => of_dense(only),
            _ => {
                Err(Error::invalid("NumPy's file", "must hold one array, or come from scipy.sparse.save_npz"))
            }
        };
    }
    let unpacked = bytes.starts_with(GZIP_SIGNATURE).then(|| unpack(bytes)).transpose()?;
    SparseMatrix::from_matrix_market(&String::from_utf8_lossy(unpacked.as_deref().unwrap_or(bytes)))
}

fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut reader = MultiGzDecoder::new(packed).take(MAX_UNPACKED_BYTES);
    reader.read_to_end(&mut bytes).map_err(|error| Error::invalid("gzip", error))?;
    ensure!(reader.limit() > 0, "gzip", "holds more than the limit of {MAX_UNPACKED_BYTES} bytes");
    Ok(bytes)
}

fn of_dense(array: &Array) -> Result<SparseMatrix> {
    let not_a_matrix =
        |_| Error::invalid("the array", format!("must be a matrix, not of the shape {:?}", array.shape()));
    let matrix = array.to_f64().into_dimensionality::<Ix2>().map_err(not_a_matrix)?;
    let present = matrix.indexed_iter().filter(|(_, value)| **value != 0.0);
    let entries = present.map(|((row, column), &value)| ([row, column], value as f32));
    SparseMatrix::from_entries([matrix.nrows(), matrix.ncols()], entries.collect())
}

/// The arrays that `scipy.sparse.save_npz` writes.
struct Scipy(Vec<(String, Array)>);

impl Scipy {
    fn matrix(&self, format: &str) -> Result<SparseMatrix> {
        let shape = <[usize; 2]>::try_from(self.indices("shape")?).map_err(|shape| {
            Error::invalid(SCIPY, format!("must have two dimensions, not the shape {shape:?}"))
        })?;
        let data = self.array("data")?;
        let entries = match format {
            "coo" => self.coordinates(&data)?,
            "csr" | "bsr" => self.compressed(&data)?,
            "csc" => self.compressed(&data)?.into_iter().map(|([a, b], value)| ([b, a], value)).collect(),
            "dia" => self.diagonals(&data, shape)?,
            _ => return Err(Error::invalid(SCIPY, format!("has the unknown format `{format}`"))),
        };
        SparseMatrix::from_entries(shape, entries)
    }

    fn array(&self, name: &str) -> Result<ArrayD<f64>> {
        let found = self.0.iter().find(|(own, _)| own == name);
        found
            .map(|(_, array)| array.to_f64())
            .ok_or_else(|| Error::invalid(SCIPY, format!("has no array `{name}`")))
    }

    fn indices(&self, name: &str) -> Result<Vec<usize>> {
        let array = self.array(name)?;
        let are_whole = array.iter().all(|&index| index >= 0.0 && index.fract() == 0.0);
        ensure!(are_whole, SCIPY, "`{name}` must hold whole numbers from 0 on");
        Ok(array.iter().map(|&index| index as usize).collect())
    }

    fn coordinates(&self, data: &ArrayD<f64>) -> Result<Entries> {
        let (rows, columns) = (self.indices("row")?, self.indices("col")?);
        ensure!(
            [rows.len(), columns.len()] == [data.len(); 2],
            SCIPY,
            "needs a `row` and a `col` for each value"
        );
        Ok(rows
            .into_iter()
            .zip(columns)
            .zip(data)
            .map(|((row, column), &value)| ([row, column], value as f32))
            .collect())
    }

    /// Compressed rows, of elements or of blocks.
    fn compressed(&self, data: &ArrayD<f64>) -> Result<Entries> {
        let starts = self.indices("indptr")?;
        let columns = self.indices("indices")?;
        let [blocks, height, width] = match *data.shape() {
            [blocks, height, width] => [blocks, height, width],
            _ => [data.len(), 1, 1],
        };
        let is_valid = starts.is_sorted() && starts.first() == Some(&0) && starts.last() == Some(&blocks);
        ensure!(
            is_valid && columns.len() == blocks,
            SCIPY,
            "its `indptr` and `indices` do not match its {blocks} values"
        );
        let entry = |(at, &value): (usize, &f64)| {
            let block = at / (height * width);
            let row = starts.partition_point(|&start| start <= block) - 1;
            let column = columns[block].saturating_mul(width).saturating_add(at % width);
            ([row * height + at / width % height, column], value as f32)
        };
        Ok(data.iter().enumerate().map(entry).collect())
    }

    /// Each row of `data` is a diagonal, by column. It is padded with whatever lies outside the matrix.
    fn diagonals(&self, data: &ArrayD<f64>, [rows, columns]: [usize; 2]) -> Result<Entries> {
        let offsets = self.array("offsets")?;
        ensure!(
            data.ndim() == 2 && data.shape()[0] == offsets.len(),
            SCIPY,
            "needs an offset for each diagonal"
        );
        let mut entries = Vec::new();
        for (diagonal, offset) in data.outer_iter().zip(offsets) {
            for (column, &value) in diagonal.iter().enumerate().take(columns) {
                let row = column as f64 - offset;
                let is_present = value != 0.0 && (0.0..rows as f64).contains(&row);
                entries.extend(is_present.then_some(([row as usize, column], value as f32)));
            }
        }
        Ok(entries)
    }
}
