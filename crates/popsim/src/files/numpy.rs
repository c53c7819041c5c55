//! NumPy's `.npy` and `.npz` files.

use std::io::{BufWriter, Cursor, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use npyz::{AutoSerialize, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use popart_ir::Array;
use popart_ir::half::f16;
use popart_ir::ndarray::{ArrayD, IxDyn, ShapeBuilder};
use poplar_sim::Element;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub(super) fn read_npy(mut bytes: &[u8]) -> Result<Array> {
    if let [_, _, _, _, _, _, 2 | 3, _, a, b, c, d, rest @ ..] = bytes {
        ensure!(
            u32::from_le_bytes([*a, *b, *c, *d]) as usize <= rest.len(),
            "its header is longer than the file"
        );
    }
    let header = NpyHeader::from_reader(&mut bytes).context("its header is not valid")?;
    let npyz::DType::Plain(element) = header.dtype() else { bail!("arrays of records are not supported") };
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
        _ => bail!("the element type {element} is not supported"),
    };
    let needed = poplar_sim::element_count(&shape)? * element.size_field() as usize;
    ensure!(
        needed <= bytes.len(),
        "the shape {shape:?} needs {needed} bytes, but only {} follow",
        bytes.len()
    );
    read(NpyFile::with_header(header, bytes), &shape)
}

fn elements<T: Deserialize>(file: NpyFile<&[u8]>, shape: &[usize]) -> Result<Array>
where
    ArrayD<T>: Into<Array>,
{
    let shape = IxDyn(shape).set_f(file.order() == Order::Fortran);
    Ok(ArrayD::from_shape_vec(shape, file.into_vec::<T>()?)?.into())
}

pub(super) fn read_npz(bytes: &[u8], is_needed: impl Fn(&str) -> bool) -> Result<Vec<(String, Array)>> {
    let (mut archive, mut arrays) = (ZipArchive::new(Cursor::new(bytes))?, Vec::new());
    let count = archive.len();
    for position in 0..count {
        let (mut file, mut bytes) = (archive.by_index(position)?, Vec::new());
        let name = file.name()?.to_string();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        file.read_to_end(&mut bytes)?;
        match read_npy(&bytes) {
            Ok(array) => arrays.push((name.to_owned(), array)),
            Err(error) if count == 1 || is_needed(name) => return Err(error.context(format!("in `{name}`"))),
            Err(_) => {}
        }
    }
    Ok(arrays)
}

/// Of several arrays with one name, which are the same output listed twice, the first is written.
pub(crate) fn write_npz(file: impl Write, arrays: &[(String, Array)]) -> Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    for (position, (name, array)) in arrays.iter().enumerate() {
        if arrays[..position].iter().any(|(earlier, _)| earlier == name) {
            continue;
        }
        let is_large = array.shape().iter().product::<usize>() >= u32::MAX as usize / 16;
        let options =
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(is_large);
        archive.start_file(format!("{name}.npy"), options)?;
        let (file, shape) = (BufWriter::new(&mut archive), array.shape());
        match array {
            Array::Device(data) => poplar_sim::with_element!(data.dtype(), T => {
                write_npy(file, shape, data.to_bytes().chunks_exact(size_of::<T>()).map(<T as Element>::from_bytes))?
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
