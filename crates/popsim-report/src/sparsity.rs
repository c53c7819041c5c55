//! What sparse layers gain, for the summary and for the page.

use poplar_sim::{Profile, SparseChoice, SparseLayer, Sparsity};

use crate::text::grouped;

/// The first `TEXT_COLUMNS` hold words, and the others numbers.
pub(crate) const HEADS: [&str; 6] = ["Layer", "runs", "shape", "density", "block", "planned gain"];
pub(crate) const TEXT_COLUMNS: usize = 2;

pub(crate) fn row(layer: &SparseLayer) -> [String; 6] {
    let SparseLayer { name, shape: [rows, columns], choice, reason, .. } = layer;
    let kind = if layer.weight.is_some() { "" } else { " attention" };
    let reason = if reason.is_empty() { String::new() } else { format!(": {reason}") };
    [
        name.clone(),
        format!("{choice}{kind}{reason}"),
        format!("{rows}×{columns}"),
        format!("{:.2}%", 100.0 * layer.density),
        if layer.density < 1.0 { layer.block.to_string() } else { String::new() },
        layer.gain.map(|gain| format!("{gain:.2}×")).unwrap_or_default(),
    ]
}

/// What the whole model gains.
pub(crate) fn sentence(profile: &Profile, sparsity: &Sparsity) -> String {
    let Sparsity { layers, dense_cycles, dense_fits } = sparsity;
    if layers.is_empty() {
        return "The model has no product with a matrix of weights and no attention, so nothing runs sparse."
            .into();
    }
    let sparse = layers.iter().filter(|layer| layer.choice != SparseChoice::Dense).count();
    let mut text = format!("Sparse layers: {sparse} of {}.", layers.len());
    if let Some(dense) = *dense_cycles {
        let speed_up = dense as f64 / profile.cycles.total.max(1) as f64;
        text += &format!(
            " With all of them dense the model takes {} cycles, so the speed-up is {speed_up:.2}×.",
            grouped(dense)
        );
    }
    if *dense_fits == Some(false) {
        text += " The dense model does not fit.";
    }
    text
}
