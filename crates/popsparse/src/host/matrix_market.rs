//! The Matrix Market exchange format. No crate reads all of its forms.

use poplar_sim::{Error, Result, ensure};

use crate::SparseMatrix;

/// What the first line says.
struct Banner {
    is_array: bool,
    has_values: bool,
    /// The factor by which an entry is repeated across the diagonal, if it is.
    mirror: Option<f32>,
}

impl Banner {
    fn parse(place: &str, line: &str) -> Result<Self> {
        let line = line.to_lowercase();
        let ["%%matrixmarket", "matrix", form, field, symmetry] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return Err(Error::invalid(
                place,
                "is not a banner like `%%MatrixMarket matrix coordinate real general`",
            ));
        };
        ensure!(
            ["coordinate", "array"].contains(&form),
            place,
            "the form must be `coordinate` or `array`, not `{form}`"
        );
        let fields = ["real", "double", "integer", "unsigned-integer", "pattern"];
        ensure!(fields.contains(&field), place, "`{field}` values are not supported");
        ensure!(
            (form, field) != ("array", "pattern"),
            place,
            "an `array` must have values, and not be a `pattern`"
        );
        let mirror = match symmetry {
            "general" => None,
            "symmetric" => Some(1.0),
            "skew-symmetric" => Some(-1.0),
            _ => return Err(Error::invalid(place, format!("`{symmetry}` matrices are not supported"))),
        };
        Ok(Self { is_array: form == "array", has_values: field != "pattern", mirror })
    }

    /// The rows, the columns, and the number of entries that follow.
    fn sizes(&self, place: &str, line: &str) -> Result<([usize; 2], u128)> {
        let numbers = line.split_whitespace().map(str::parse).collect::<Result<Vec<usize>, _>>();
        let (shape, entries) = match (numbers.as_deref(), self.is_array) {
            (Ok(&[rows, columns, entries]), false) => ([rows, columns], entries as u128),
            (Ok(&[rows, columns]), true) => {
                let all = rows as u128 * columns as u128;
                let below = all.saturating_sub(rows as u128) / 2;
                (
                    [rows, columns],
                    self.mirror.map_or(all, |sign| if sign > 0.0 { all - below } else { below }),
                )
            }
            (_, false) => {
                return Err(Error::invalid(place, format!("needs rows, columns and entries, not `{line}`")));
            }
            (_, true) => return Err(Error::invalid(place, format!("needs rows and columns, not `{line}`"))),
        };
        ensure!(
            self.mirror.is_none() || shape[0] == shape[1],
            place,
            "a matrix with a symmetry must be square"
        );
        Ok((shape, entries))
    }

    /// An array lists its columns in turn. With a symmetry each begins at the diagonal, or if that is zero, below it.
    fn array_positions(&self, [rows, columns]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
        let first_row = |column: usize| self.mirror.map_or(0, |sign| column + usize::from(sign < 0.0));
        (0..columns)
            .take_while(move |_| rows > 0)
            .flat_map(move |column| (first_row(column)..rows).map(move |row| [row, column]))
    }

    /// A line of the coordinate form, with its position counted from 0.
    fn entry(&self, place: &str, line: &str, [rows, columns]: [usize; 2]) -> Result<([usize; 2], f32)> {
        let read = || {
            let mut words = line.split_whitespace();
            let position: [usize; 2] = [words.next()?.parse().ok()?, words.next()?.parse().ok()?];
            let value = if self.has_values { number(words.next()?)? } else { 1.0 };
            words.next().is_none().then_some((position, value))
        };
        let last = if self.has_values { "a finite f32" } else { "no value" };
        let malformed = || Error::invalid(place, format!("needs a row, a column and {last}, not `{line}`"));
        let ([row, column], value) = read().ok_or_else(malformed)?;
        ensure!(
            (1..=rows).contains(&row) && (1..=columns).contains(&column),
            place,
            "({row}, {column}) is outside {rows}×{columns}, counting from 1"
        );
        Ok(([row - 1, column - 1], value))
    }
}

impl SparseMatrix {
    /// Reads a Matrix Market file, as blocks of one element.
    ///
    /// It may list coordinates or be an array, whose zeros are left out; have real numbers, integers or only a pattern,
    /// whose values are 1; and be general, symmetric or skew-symmetric. Entries that are listed twice are added, as other
    /// readers do.
    pub fn from_matrix_market(text: &str) -> Result<Self> {
        let mut lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            // Old Mac files end their lines with a carriage return alone.
            .flat_map(|line| line.split('\r'))
            .map(str::trim)
            .zip(1_usize..)
            .filter(|(line, _)| !line.is_empty())
            .map(|(line, number)| (format!("Matrix Market line {number}"), line));
        let (place, first) = lines.next().ok_or_else(|| Error::invalid("Matrix Market file", "is empty"))?;
        let banner = Banner::parse(&place, first)?;
        let mut lines = lines.filter(|(_, line)| !line.starts_with('%'));
        let (place, sizes) =
            lines.next().ok_or_else(|| Error::invalid(place, "is not followed by the sizes"))?;
        let (shape, declared) = banner.sizes(&place, sizes)?;

        let mut positions = banner.array_positions(shape);
        let mut entries = Vec::new();
        let mut listed = 0;
        for (place, line) in lines {
            listed += 1;
            let ([row, column], value) = if banner.is_array {
                let malformed = || Error::invalid(&place, format!("needs one finite f32, not `{line}`"));
                let value = number(line).ok_or_else(malformed)?;
                let Some(position) = positions.next().filter(|_| value != 0.0) else { continue };
                (position, value)
            } else {
                banner.entry(&place, line, shape)?
            };
            entries.push(([row, column], value));
            entries.extend(banner.mirror.filter(|_| row != column).map(|sign| ([column, row], sign * value)));
        }
        ensure!(listed == declared, place, "declares {declared} entries, but {listed} follow");
        Self::from_entries(shape, entries)
    }
}

/// Fortran writes the exponent of a double with a D.
fn number(word: &str) -> Option<f32> {
    word.replace(['d', 'D'], "e").parse().ok().filter(|value: &f32| value.is_finite())
}
