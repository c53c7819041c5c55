//! How a run was set up, and what each part of that costs.

use poplar_sim::{Profile, Target};

use crate::text::{grouped, percent, size};

/// A setting that counts something. It is 1 unless it is given.
pub(crate) fn count(profile: &Profile, name: &str) -> u64 {
    profile.setting(name).and_then(|text| text.parse::<u32>().ok()).unwrap_or(1).max(1).into()
}

/// Going by the first axis of the first input.
pub(crate) fn batch_of_a_replica(profile: &Profile) -> Option<u64> {
    let (_, shape) = profile.setting("shape")?.rsplit_once('=')?;
    Some(shape.split('x').next()?.parse::<u64>().ok()? / count(profile, "replicas"))
}

/// The tiles of the chip, if the target has been cut to fewer.
pub(crate) fn whole_chip(target: &Target) -> Option<usize> {
    Target::built_in(&target.base)
        .ok()
        .map(|chip| chip.tiles_per_ipu)
        .filter(|&all| all > target.tiles_per_ipu)
}

/// The settings as they would be typed. A long list of one flag is cut short.
pub(crate) fn flags(profile: &Profile) -> Vec<String> {
    const OF_ONE_FLAG: usize = 6;
    let typed = |[name, value]: &[String; 2]| {
        let quoted = shlex::try_quote(value).unwrap_or_default();
        if value.is_empty() { format!("--{name}") } else { format!("--{name} {quoted}") }
    };
    let mut flags = Vec::new();
    for alike in profile.settings.chunk_by(|a, b| a[0] == b[0]) {
        flags.extend(alike.iter().take(OF_ONE_FLAG).map(typed));
        flags
            .extend((alike.len() > OF_ONE_FLAG).then(|| format!("(and {} more)", alike.len() - OF_ONE_FLAG)));
    }
    flags
}

/// A name and a sentence for each way in which the run uses the machine.
pub(crate) fn facts(profile: &Profile) -> Vec<(&'static str, String)> {
    let facts = [
        ("Target", Some(target(&profile.target))),
        ("Number formats", formats(profile)),
        ("Tensor parallelism", tensor_parallelism(profile)),
        ("Replicas", replicas(profile)),
        ("Streaming Memory", streaming(profile)),
    ];
    facts.into_iter().filter_map(|(name, text)| Some((name, text?))).collect()
}

fn target(target: &Target) -> String {
    let ipus = if target.ipus == 1 { "1 IPU".into() } else { format!("{} IPUs", target.ipus) };
    let cut = whole_chip(target).map(|all| format!(" of its {}", grouped(all as u64))).unwrap_or_default();
    let io = if target.io_tiles > 0 {
        format!(" {} of them only pass data on.", target.io_tiles)
    } else {
        String::new()
    };
    format!(
        "{}: {ipus} at {} MHz, with {}{cut} tiles of {}.{io}",
        target.name,
        target.clock_mhz,
        grouped(target.tiles_per_ipu as u64),
        size(target.tile_bytes)
    )
}

fn formats(profile: &Profile) -> Option<String> {
    let wide = profile.flops.saturating_sub(profile.half_flops).saturating_sub(profile.fp8_flops);
    let by_type = [(wide, "f32"), (profile.half_flops, "f16"), (profile.fp8_flops, "fp8")];
    let shares = by_type.iter().filter(|(flops, _)| *flops > 0);
    let shares =
        Vec::from_iter(shares.map(|(flops, name)| format!("{} in {name}", percent(*flops, profile.flops))));
    let sentences = [
        (!shares.is_empty()).then(|| format!("The floating-point work is {}.", shares.join(" and "))),
        profile.setting("weights").map(|format| format!("Weights are stored as {format}.")),
        profile.setting("partials").map(|format| format!("Products add up in {format}.")),
    ];
    Some(Vec::from_iter(sentences.into_iter().flatten()).join(" ")).filter(|text| !text.is_empty())
}

fn links(profile: &Profile) -> String {
    let share = percent(profile.cycles.link, profile.cycles.total);
    format!("The links between IPUs carry {} in all, in {share} of the cycles.", size(profile.link_bytes))
}

fn tensor_parallelism(profile: &Profile) -> Option<String> {
    let shards = count(profile, "tensor-parallel");
    (shards > 1).then(|| format!("Each layer is split over {shards} IPUs. {}", links(profile)))
}

fn replicas(profile: &Profile) -> Option<String> {
    let replicas = count(profile, "replicas");
    (replicas > 1)
        .then(|| format!("{replicas} copies share each batch, and run at the same time. {}", links(profile)))
}

fn streaming(profile: &Profile) -> Option<String> {
    let bytes = profile.memory.remote_bytes;
    let share = percent(profile.cycles.remote, profile.cycles.total);
    (bytes > 0).then(|| {
        format!("{} stay off the chip, and their transfers take {share} of the cycles.", size(bytes))
    })
}
