//! What many errors come to.

/// All are in the unit of the errors, and NaN if there are none.
pub(crate) struct Errors {
    /// Of their sizes.
    pub median: f64,
    pub ninetieth: f64,
    pub worst: f64,
    /// Their median with its sign.
    pub bias: f64,
}

impl Errors {
    pub(crate) fn of(signed: &[f64]) -> Self {
        let sizes: Vec<_> = signed.iter().map(|error| error.abs()).collect();
        let [median, ninetieth, worst] = [0.5, 0.9, 1.0].map(|share| quantile(&sizes, share));
        Self { median, ninetieth, worst, bias: quantile(signed, 0.5) }
    }
}

fn quantile(values: &[f64], share: f64) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    let at = share * values.len().saturating_sub(1) as f64;
    values
        .get(at.ceil() as usize)
        .map_or(f64::NAN, |above| above + (values[at as usize] - above) * (at.ceil() - at))
}
