//! NumPy's `.npy` and `.npz` files.

use std::io::{BufWriter, Cursor, Read, Write};

use npyz::{AutoSerialize, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use popart_ir::Array;
use popart_ir::half::f16;
use popart_ir::ndarray::{ArrayD, IxDyn, ShapeBuilder};
use poplar_sim::Element;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// Why a file cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It is not what its format says.
    #[error("{0}")]
    Malformed(String),
    /// The bytes could not be moved.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The archive around the arrays is damaged.
    #[error(transparent)]
    Archive(#[from] zip::result::ZipError),
    /// An array is too large.
    #[error(transparent)]
    Size(#[from] poplar_sim::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

fn malformed(problem: impl ToString) -> Error {
    Error::Malformed(problem.to_string())
}

macro_rules! ensure {
    ($holds:expr, $($problem:tt)+) => {
        if !$holds {
            return Err(malformed(format_args!($($problem)+)));
        }
    };
}

/// What every `.npy` file begins with.
pub const NPY_SIGNATURE: &[u8] = b"\x93NUMPY";
/// And every `.npz` file.
pub const NPZ_SIGNATURE: &[u8] = b"PK";
/// NumPy's own reader stops at 10,000.
const MAX_HEADER_BYTES: u64 = 1 << 16;

/// The next `len` bytes, or fewer at the end. Memory grows with what is there, not with what is asked for.
fn next_bytes(file: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Refuses first what would make `npyz` allocate, recurse or overflow.
fn read_header(file: &mut impl Read) -> Result<NpyHeader> {
    let start = next_bytes(file, 8)?;
    ensure!(start.starts_with(NPY_SIGNATURE), "it is not a NumPy array");
    let len_bytes = next_bytes(file, if start.get(6) == Some(&1) { 2 } else { 4 })?;
    let len = len_bytes.iter().rfold(0, |len, &byte| len << 8 | u64::from(byte));
    ensure!(len <= MAX_HEADER_BYTES, "its header claims {len} bytes, and the limit is {MAX_HEADER_BYTES}");
    let text = next_bytes(file, len)?;
    ensure!(text.len() as u64 == len, "it ends within its header");
    ensure!(
        text.iter().filter(|byte| b"{[(".contains(byte)).count() <= 2,
        "its header is not that of a plain array; arrays of records are not supported"
    );
    let words = String::from_utf8_lossy(&text);
    let shape =
        words.split(['(', '[', ')', ']']).nth(1).ok_or_else(|| malformed("its header has no shape"))?;
    let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty()).map(str::parse);
    let sizes: Vec<usize> = sizes
        .collect::<Result<_, _>>()
        .map_err(|_| malformed(format!("its shape ({shape}) is not valid")))?;
    poplar_sim::element_count(&sizes)?;
    NpyHeader::from_reader(&*[start, len_bytes, text].concat())
        .map_err(|error| malformed(format!("its header is not valid: {error}")))
}

/// The array of a `.npy` file.
pub fn read_npy(mut file: impl Read) -> Result<Array> {
    let header = read_header(&mut file)?;
    let npyz::DType::Plain(element) = header.dtype() else {
        return Err(malformed("arrays of records are not supported"));
    };
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let read = match (element.type_char(), element.size_field()) {
        (TypeChar::Bool, 1) => elements::<bool>,
        (TypeChar::Float, 2) => elements::<f16>,
        (TypeChar::Float, 4) => elements::<f32>,
        (TypeChar::Float, 8) => elements::<f64>,
        (TypeChar::Int, 1) => elements::<i8>,
        (TypeChar::Int, 2) => elements::<i16>,
        (TypeChar::Int, 4) => elements::<i32>,
        (TypeChar::Int, 8) => elements::<i64>,
        (TypeChar::Uint, 1) => elements::<u8>,
        (TypeChar::Uint, 2) => elements::<u16>,
        (TypeChar::Uint, 4) => elements::<u32>,
        (TypeChar::Uint, 8) => elements::<u64>,
        _ => return Err(malformed(format!("the element type {element} is not supported"))),
    };
    let needed = poplar_sim::element_count(&shape)? * element.size_field() as usize;
    let bytes = next_bytes(&mut file, needed as u64)?;
    ensure!(
        needed == bytes.len(),
        "the shape {shape:?} needs {needed} bytes, but only {} follow",
        bytes.len()
    );
    // An archive checks its checksum at the end of the entry.
    next_bytes(&mut file, 1)?;
    // It may hold a whole copy of the bytes.
    drop(file);
    read(NpyFile::with_header(header, &bytes), &shape)
}

/// The one string that an array of a `.npz` file holds, if it is there.
pub(crate) fn read_label(bytes: &[u8], name: &str) -> Result<Option<String>> {
    const MAX_BYTES: u64 = 64;
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let Ok(mut file) = archive.by_name(&format!("{name}.npy")) else { return Ok(None) };
    read_header(&mut file)?;
    // Letters are padded with zeros, whether they take one byte or four.
    let letters = next_bytes(&mut file, MAX_BYTES)?.into_iter().filter(u8::is_ascii_graphic);
    Ok(Some(letters.map(char::from).collect()))
}

fn elements<T: Deserialize>(file: NpyFile<&[u8]>, shape: &[usize]) -> Result<Array>
where
    ArrayD<T>: Into<Array>,
{
    let shape = IxDyn(shape).set_f(file.order() == Order::Fortran);
    Ok(ArrayD::from_shape_vec(shape, file.into_vec::<T>()?).map_err(malformed)?.into())
}

/// The arrays of a `.npz` file. One that cannot be read is left out, unless it `is_needed`.
pub fn read_npz(bytes: &[u8], is_needed: impl Fn(&str) -> bool) -> Result<Vec<(String, Array)>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let mut arrays = Vec::new();
    let count = archive.len();
    for position in 0..count {
        let file = archive.by_index(position)?;
        let name = file.name()?.to_string();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        match read_npy(file) {
            Ok(array) => arrays.push((name.to_owned(), array)),
            Err(error) if count == 1 || is_needed(name) => {
                return Err(malformed(format!("in `{name}`: {error}")));
            }
            Err(_) => {}
        }
    }
    Ok(arrays)
}

/// Of several arrays with one name, which are the same output listed twice, the first is written.
pub fn write_npz(file: impl Write, arrays: &[(String, Array)]) -> Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    for (position, (name, array)) in arrays.iter().enumerate() {
        if arrays[..position].iter().any(|(earlier, _)| earlier == name) {
            continue;
        }
        let is_large = array.shape().iter().product::<usize>() >= u32::MAX as usize / 16;
        let options =
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(is_large);
        archive.start_file(format!("{name}.npy"), options)?;
        let file = BufWriter::new(&mut archive);
        let shape = array.shape();
        match array {
            // NumPy's files have no narrow formats.
            Array::Device(data) => poplar_sim::with_element!(data.dtype().working(), T => {
                let bytes = data.widened().to_bytes();
                write_npy(file, shape, bytes.chunks_exact(size_of::<T>()).map(<T as Element>::from_bytes))?
            }),
            _ => write_npy(file, shape, array.to_f64())?,
        }
    }
    Ok(archive.finish().map(drop)?)
}

fn write_npy<T: AutoSerialize>(
    mut file: impl Write,
    shape: &[usize],
    elements: impl IntoIterator<Item = T>,
) -> Result<()> {
    let shape: Vec<_> = shape.iter().map(|&size| size as u64).collect();
    let mut writer =
        npyz::WriteOptions::<T>::new().default_dtype().shape(&shape).writer(&mut file).begin_nd()?;
    writer.extend(elements)?;
    writer.finish()?;
    Ok(file.flush()?)
}
