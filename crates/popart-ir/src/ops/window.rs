//! The attributes that convolution and pooling share.

use poplin::Window;

use super::prelude::*;

/// `auto_pad`
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Given,
    /// As much as keeps the size, over the stride. An odd amount has its extra position last, or first.
    Same {
        extra_first: bool,
    },
}

/// What a node says of its window along one dimension.
pub(super) struct Slide {
    pub size: i64,
    pub stride: i64,
    pub dilation: i64,
    pub pads: [i64; 2],
    pub padding: Padding,
}

impl Slide {
    /// One for each dimension of `kernel`.
    pub(super) fn read(node: &mut Import<'_>, kernel: &[usize]) -> crate::Result<Vec<Self>> {
        let rank = kernel.len();
        let kernel: Vec<_> = kernel.iter().map(|&size| size as i64).collect();
        let strides = list(node, "strides", rank, 1)?;
        let dilations = list(node, "dilations", rank, 1)?;
        let pads = list(node, "pads", 2 * rank, 0)?;
        ensure!(
            kernel.iter().all(|size| (1..LIMIT).contains(size)),
            "kernel",
            "cannot have the shape {kernel:?}"
        );
        let same = |extra_first| Some(Padding::Same { extra_first });
        let choices = [
            ("NOTSET", None),
            ("", None),
            ("VALID", Some(Padding::Given)),
            ("SAME_UPPER", same(false)),
            ("SAME_LOWER", same(true)),
        ];
        let automatic = node.choice("auto_pad", &choices)?;
        ensure!(
            automatic.is_none() || pads.iter().all(|&pad| pad == 0),
            "attribute `pads`",
            "cannot be given with `auto_pad`"
        );
        let slide = |axis: usize| Self {
            size: kernel[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            pads: [pads[axis], pads[rank + axis]],
            padding: automatic.unwrap_or(Padding::Given),
        };
        Ok((0..rank).map(slide).collect())
    }

    /// The inputs that so many outputs span.
    pub(super) fn span(&self, outputs: usize) -> i64 {
        (outputs as i64 - 1).saturating_mul(self.stride).saturating_add((self.size - 1) * self.dilation + 1)
    }

    /// The low side's share of `total` padding.
    pub(super) fn low_share(total: i64, extra_first: bool) -> i64 {
        (total.max(0) + i64::from(extra_first)) / 2
    }

    pub(super) fn with_padding(&self, [low, high]: [i64; 2]) -> Window {
        Window::new(self.size as usize)
            .stride(self.stride as usize)
            .dilation(self.dilation as usize)
            .padding(low, high)
    }

    /// The window on so many inputs.
    pub(super) fn over(&self, inputs: usize) -> Window {
        let Padding::Same { extra_first } = self.padding else { return self.with_padding(self.pads) };
        let total = (self.span(inputs.div_ceil(self.stride as usize)) - inputs as i64).max(0);
        let low = Self::low_share(total, extra_first);
        self.with_padding([low, total - low])
    }
}

/// Keeps the products of two settings within 64 bits.
pub(super) const LIMIT: i64 = 1 << 30;

/// An attribute of `len` numbers, none below `default`.
pub(super) fn list(node: &mut Import<'_>, name: &str, len: usize, default: i64) -> crate::Result<Vec<i64>> {
    let given = node.ints(name)?.filter(|given| !given.is_empty()).unwrap_or_else(|| vec![default; len]);
    let is_valid = given.len() == len && given.iter().all(|number| (default..LIMIT).contains(number));
    ensure!(
        is_valid,
        format!("attribute `{name}`"),
        "is {given:?}, but must be {len} numbers from {default} up to 2^30"
    );
    Ok(given)
}
