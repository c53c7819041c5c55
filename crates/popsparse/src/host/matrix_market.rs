//! The coordinate form of the Matrix Market exchange format.

use std::collections::BTreeMap;

use poplar_sim::{Error, Result, ensure};

use crate::{Pattern, SparseMatrix};

impl SparseMatrix {
    /// Reads a Matrix Market file in coordinate form, as blocks of one element.
    ///
    /// It may be real, integer or a pattern, whose values are 1; and general, symmetric or skew-symmetric. Entries
    /// that are listed twice are added, as other readers do.
    pub fn from_matrix_market(text: &str) -> Result<Self> {
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            // Old Mac files end their lines with a carriage return alone.
            .flat_map(|line| line.split('\r'))
            .map(str::trim)
            .zip(1..)
            .filter(|(line, _)| !line.is_empty());
        let mut lines =
            lines.map(|(line, number): (&str, usize)| (format!("Matrix Market line {number}"), line));
        let (place, banner) = lines.next().ok_or_else(|| Error::invalid("Matrix Market file", "is empty"))?;
        let banner = banner.to_lowercase();
        let ["%%matrixmarket", "matrix", form, field, symmetry] =
            banner.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return Err(Error::invalid(
                place,
                "is not a banner like `%%MatrixMarket matrix coordinate real general`",
            ));
        };
        ensure!(form == "coordinate", place, "the form must be `coordinate`, not `{form}`");
        ensure!(
            ["real", "double", "integer", "pattern"].contains(&field),
            place,
            "`{field}` values are not supported"
        );
        let mirror = match symmetry {
            "general" => None,
            "symmetric" => Some(1.0),
            "skew-symmetric" => Some(-1.0),
            _ => return Err(Error::invalid(place, format!("`{symmetry}` matrices are not supported"))),
        };

        let mut lines = lines.filter(|(_, line)| !line.starts_with('%'));
        let (place, sizes) =
            lines.next().ok_or_else(|| Error::invalid(place, "is not followed by the sizes"))?;
        let Ok(&[rows, columns, declared]) =
            sizes.split_whitespace().map(str::parse).collect::<Result<Vec<usize>, _>>().as_deref()
        else {
            return Err(Error::invalid(place, format!("needs rows, columns and entries, not `{sizes}`")));
        };
        ensure!(mirror.is_none() || rows == columns, place, "a {symmetry} matrix must be square");
        let (mut entries, mut listed) = (BTreeMap::<_, f32>::new(), 0);
        for (place, line) in lines {
            let ([row, column], value) = entry(line, field == "pattern").ok_or_else(|| {
                Error::invalid(
                    &place,
                    format!(
                        "needs a row, a column{}, not `{line}`",
                        if field == "pattern" { " and no value" } else { " and a finite f32" }
                    ),
                )
            })?;
            ensure!(
                (1..=rows).contains(&row) && (1..=columns).contains(&column),
                place,
                "({row}, {column}) is outside {rows}×{columns}, counting from 1"
            );
            let sum = entries.entry([row - 1, column - 1]).or_default();
            *sum += value;
            ensure!(
                sum.is_finite(),
                place,
                "the entries at ({row}, {column}) add up to more than an f32 holds"
            );
            if let Some(sign) = mirror.filter(|_| row != column) {
                *entries.entry([column - 1, row - 1]).or_default() += sign * value;
            }
            listed += 1;
        }
        ensure!(listed == declared, place, "declares {declared} entries, but {listed} follow");
        Self::new(
            Pattern::new([rows, columns], [1, 1], entries.keys().copied())?,
            entries.into_values().collect(),
        )
    }
}

fn entry(line: &str, is_pattern: bool) -> Option<([usize; 2], f32)> {
    let mut words = line.split_whitespace();
    let position = [words.next()?.parse().ok()?, words.next()?.parse().ok()?];
    // Fortran writes the exponent of a double with a D.
    let value: f32 = if is_pattern { 1.0 } else { words.next()?.replace(['d', 'D'], "e").parse().ok()? };
    (words.next().is_none() && value.is_finite()).then_some((position, value))
}
