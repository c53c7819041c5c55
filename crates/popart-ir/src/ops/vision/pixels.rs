//! Interpolation at coordinates that are data: a lookup of each neighbouring pixel, with all its channels.

use crate::ops::Gather;
use crate::ops::prelude::*;

/// A neighbour along one axis. Its position is a whole number, and one outside the image reads as zero.
#[derive(Clone)]
pub(super) struct Tap {
    pub position: Expr,
    pub weight: Expr,
}

/// The two neighbours of `x`.
pub(super) fn linear(x: Expr) -> Vec<Tap> {
    let low = x.clone().floor();
    let part = x.clone() - x.floor();
    vec![Tap { position: low.clone(), weight: 1.0 - part.clone() }, Tap { position: low + 1, weight: part }]
}

/// A batch of images, as a table with a row for each pixel and then a row of zeros.
pub(super) struct Pixels {
    table: ValueId,
    images: usize,
    field: Vec<usize>,
}

impl Pixels {
    pub(super) fn of(node: &mut Import<'_>, images: ValueId) -> crate::Result<Self> {
        let shape = node.shape(images);
        ensure!(
            (3..=6).contains(&shape.len()),
            "input",
            "must have a batch, channels and one to four more dimensions"
        );
        let channels = shape[1];
        let field = shape[2..].to_vec();
        let by_pixel = node.moved(images, 1, shape.len() - 1)?;
        let rows = node.reshaped(by_pixel, &[shape[0] * field.iter().product::<usize>(), channels])?;
        let outside = node.zeros(node.dtype(images), &[1, channels])?;
        Ok(Self { table: node.joined(&[rows, outside], 0)?, images: shape[0], field })
    }

    /// The channels at each point, along a new last axis. A point has an `image` and a coordinate for each axis, whose
    /// neighbours `taps` gives from the axis's size. Their weighted pixels are put together by `combine`.
    pub(super) fn sample(
        &self,
        node: &mut Import<'_>,
        image: ValueId,
        coordinates: &[ValueId],
        taps: impl Fn(Expr, f64) -> Vec<Tap>,
        combine: fn(Expr, Expr) -> Expr,
    ) -> crate::Result<ValueId> {
        let mut neighbours = vec![Vec::new()];
        for (axis, &size) in self.field.iter().enumerate() {
            let along = taps(arg(axis), size as f64);
            let extended = |so_far: Vec<Tap>| {
                along.iter().map(move |tap| [&so_far[..], std::slice::from_ref(tap)].concat())
            };
            neighbours = neighbours.into_iter().flat_map(extended).collect();
        }
        let args = [coordinates, &[image]].concat();
        let mut result = None;
        for neighbour in &neighbours {
            let rows = node.precisely(|node| node.map(self.row(neighbour), &args))?;
            let pixels = node.add(Gather::rows(0), &[self.table, rows])?;
            if neighbours.len() == 1 {
                return Ok(pixels);
            }
            let weight =
                neighbour[1..].iter().fold(neighbour[0].weight.clone(), |all, tap| all * tap.weight.clone());
            let weights = node.precisely(|node| node.map(weight, &args))?;
            let weights = node.reshaped(weights, &[&node.shape(weights)[..], &[1]].concat())?;
            let term = arg(0) * arg(1).cast_like(arg(0));
            result = Some(match result {
                None => node.map(term, &[pixels, weights])?,
                Some(so_far) => node.map(combine(arg(2), term), &[pixels, weights, so_far])?,
            });
        }
        Ok(result.expect("every point has a neighbour"))
    }

    fn row(&self, neighbour: &[Tap]) -> Expr {
        let mut row = arg(self.field.len()).position_in(self.images as i64);
        let mut insides = Vec::new();
        for (Tap { position, .. }, &size) in neighbour.iter().zip(&self.field) {
            let is_inside = position.clone().greater_equal(0) & position.clone().less(size as f64);
            row = row * size as i64 + is_inside.clone().select(position.clone(), 0).cast(DType::I64);
            insides.push(is_inside);
        }
        let zeros = (self.images * self.field.iter().product::<usize>()) as i64;
        insides.into_iter().fold(row, |row, is_inside| is_inside.select(row, zeros))
    }
}
