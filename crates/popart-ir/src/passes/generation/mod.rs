//! Imports a language model as two programs, decode and prefill, which keep its cache on the device.
//!
//! Each is the model for a past that fills the cache but for the new tokens. What has not come yet is padding at the start,
//! which exported decoders know how to mask. `step` makes their inputs from counters on the device. `ring` then turns each
//! "join to the past" into a write in place, `positions` lets what counts tokens follow them, and `choice` ends each
//! program with a token, from the logits that `last_token` leaves.

mod choice;
mod last_token;
mod positions;
mod ring;
mod step;

use poplar_sim::{DType, Data, ensure};
use rustc_hash::FxHashMap;
pub(crate) use step::Counters;
use step::Step;

use super::import::add_model;
use crate::generation::{Cache, Plan, Role, Variant};
use crate::ir::{Ir, Origin, Output, Provenance, Sink, Type, ValueId};
use crate::ops::import::{Names, Past, Settings, on_device};
use crate::ops::{Emit, PastLength, WriteCache};
use crate::{AnchorKind, Dim, Model, Result, SessionOptions, ValueInfo, VirtualGraphMode};

/// The two programs. Decode comes first, so that the weights are laid out for it.
pub(crate) const DECODE: usize = 0;
pub(crate) const PREFILL: usize = 1;
/// The inputs that the host feeds: the decoder's new tokens, and what the encoder reads.
pub(crate) const TOKENS: &str = "tokens";
pub(crate) const SOURCE: &str = "source";

pub(super) fn import(plan: &Plan, options: &SessionOptions) -> Result<Ir> {
    let mut ir = Ir::default();
    let counters =
        ir.add_value("counters", Type::new(DType::I64, &[Counters::len(plan.batch)]), Origin::State);
    ir.counters = Some(counters);
    let mut programs = Programs {
        ir,
        plan,
        options,
        caches: plan.model.caches()?,
        encoded: None,
        state: FxHashMap::default(),
    };
    if let Some(encoder) = &plan.model.encoder {
        // Decode needs the shape of the encoder's result.
        let step = Step::begin(&mut programs.ir, plan, PREFILL)?;
        programs.encoded = Some((step, programs.encode(encoder, step)?));
    }
    programs.add(DECODE, Variant { model: &plan.model.decoder, has_past: true })?;
    programs.add(PREFILL, plan.model.prefill())?;
    programs.ir.prune();
    Ok(programs.ir)
}

struct Programs<'a> {
    ir: Ir,
    plan: &'a Plan,
    options: &'a SessionOptions,
    caches: Vec<Cache<'a>>,
    /// Prefill's step, and the encoder's result in it.
    encoded: Option<(Step<'a>, ValueId)>,
    /// By the decoder's input, what is kept on the device for it.
    state: FxHashMap<&'a str, ValueId>,
}

impl<'a> Programs<'a> {
    fn add_model(&mut self, model: &Model, names: Names, past: Option<&Past>) -> Result<Names> {
        let placement =
            (self.options.virtual_graph_mode != VirtualGraphMode::Off).then_some(model.0.placement);
        let settings = Settings {
            opset: model.0.opset,
            placement,
            is_training: false,
            is_evaluating: false,
            parts: 1,
            given: &[],
            past,
            sizing: None,
        };
        add_model(&mut self.ir, model, names, None, settings)
    }

    fn declared_type(&mut self, input: &ValueInfo) -> DType {
        input.element_type.map_or(DType::F32, |declared| on_device(&mut self.ir, declared))
    }

    fn encode(&mut self, encoder: &Model, step: Step<'_>) -> Result<ValueId> {
        let mut names = Names::default();
        let shape = [&[self.plan.batch], &self.plan.source[..]].concat();
        for input in encoder.inputs() {
            let dtype = self.declared_type(input);
            let value = if Some(input) == self.plan.model.source() {
                self.ir.add_value(SOURCE, Type::new(dtype, &shape), Origin::Input)
            } else {
                ensure!(
                    input.name == "attention_mask",
                    format!("input `{}`", input.name),
                    "is not one that an encoder can be given"
                );
                let mask = step.source_mask(&mut self.ir, shape[1])?;
                inputs(&mut self.ir).cast(mask, dtype)?
            };
            names.insert(&input.name, value);
        }
        let first = encoder.outputs().first().map_or("last_hidden_state", |output| &output.name);
        let encoded = self.add_model(encoder, names, None)?.get("output", first)?;
        ensure!(
            self.ir[encoded].ty.shape.len() == 3,
            format!("output `{first}`"),
            "must have three dimensions"
        );
        self.keep(PREFILL, encoded);
        Ok(encoded)
    }

    /// Makes a program compute `value`.
    fn keep(&mut self, entry: usize, value: ValueId) {
        self.ir.add_output(Output { entry, ..Output::new(&self.ir[value].name, value, Sink::Keep) });
    }

    fn add(&mut self, entry: usize, variant: Variant<'a>) -> Result<()> {
        let plan = self.plan;
        let encoded = self.encoded.filter(|_| entry == PREFILL);
        let step = encoded.map_or_else(|| Step::begin(&mut self.ir, plan, entry), |(step, _)| Ok(step))?;
        let room = if variant.has_past { plan.capacity - step.new } else { 0 };
        let tokens = self.ir.add_value(TOKENS, Type::new(DType::I32, &[plan.batch, step.new]), Origin::Input);
        let emit = &mut inputs(&mut self.ir);
        let nominal = emit.constant(Data::scalar(room as i64));
        let mut past = Past {
            length: emit.add(PastLength, &[nominal])?,
            room,
            growing: FxHashMap::default(),
            is_token: step.is_token(&mut self.ir, room + step.new)?,
            positions: step.positions(&mut self.ir)?,
        };
        let mut given = Names::default();
        for input in variant.model.inputs() {
            let value = self.input(input, variant, step, tokens, &mut past)?;
            given.insert(&input.name, value);
        }
        let names = self.add_model(variant.model, given, variant.has_past.then_some(&past))?;
        let logits = names.get("output", "logits")?;
        let shape = self.ir[logits].ty.shape.clone();
        let is_by_token = matches!(shape[..], [batch, new, words] if words > 0 && batch == plan.batch && [1, step.new].contains(&new));
        plan.check_vocabulary(shape[2])?;
        let has_needed_logits = !plan.pads_at_end() || shape.get(1) == Some(&step.new);
        ensure!(
            has_needed_logits,
            "the prompts",
            "differ in length, but the decoder gives only its last position's logits"
        );
        ensure!(is_by_token, "output `logits`", "has the shape {shape:?}, not [batch, tokens, vocabulary]");

        if !variant.has_past {
            self.fill_caches(&names, step)?;
        }
        let last_output = self.ir.outputs().len();
        self.keep(entry, logits);
        if variant.has_past {
            self.extend_caches(&names, step, tokens, &past)?;
        }
        self.ir.replace_uses(past.length, nominal);
        self.ir.prune();
        let logits = self.ir.take_outputs(last_output)[0].value;
        let last = last_token::of(&mut self.ir, logits, step)?;
        let token = choice::choose(&mut self.ir, last, &plan.choice, step)?;
        let sink = Sink::Anchor(AnchorKind::Final, DType::I32.into());
        self.ir.add_output(Output { entry, ..Output::new("token", token, sink) });
        Ok(())
    }

    fn input(
        &mut self,
        input: &'a ValueInfo,
        variant: Variant<'_>,
        step: Step<'_>,
        tokens: ValueId,
        past: &mut Past,
    ) -> Result<ValueId> {
        let role = Role::of(&input.name)?;
        let dtype = self.declared_type(input);
        let encoded = self.encoded.map(|(_, encoded)| encoded);
        let source_len = encoded.map_or(0, |encoded| self.ir[encoded].ty.shape[1]);
        if let Some([Dim::Fixed(size), ..]) = input.dims.as_deref().filter(|_| role == Role::Tokens) {
            ensure!(
                *size == self.plan.batch,
                "the model",
                "is exported for a batch of {size}, not {}",
                self.plan.batch
            );
        }
        let emit = &mut inputs(&mut self.ir);
        let value = match (role, encoded) {
            (Role::Tokens, _) => tokens,
            (Role::Mask, _) => past.is_token,
            (Role::Positions, _) => past.positions,
            (Role::CachePositions, _) => {
                let offsets = emit.iota(step.new, 0)?;
                emit.plus(offsets, [past.length])?
            }
            (Role::TokenTypes, _) => emit.zeros(dtype, &[self.plan.batch, step.new])?,
            (Role::LogitsToKeep, _) => emit.constant(Data::scalar(1_i64)),
            (Role::HasPast, _) => emit.constant(vec![variant.has_past]),
            (Role::EncoderMask, _) => step.source_mask(&mut self.ir, source_len)?,
            (Role::Encoded, Some(encoded)) if !variant.has_past => encoded,
            (Role::Encoded, _) => {
                let shape = encoded.map(|encoded| emit.shape(encoded)).unwrap_or_default();
                self.state_for(input, Type::new(dtype, &shape))
            }
            (Role::Cache, _) => {
                let cache = self.caches.iter().find(|cache| cache.past.name == input.name);
                let cache = cache
                    .ok_or_else(|| crate::Error::invalid("the first step's decoder", "must take no past"))?;
                let tokens = if cache.is_cross { source_len } else { past.room };
                let ty = Type::new(dtype, &cache.shape(self.plan.batch, tokens, &self.options.dims)?);
                crate::limits::checked_len(&ty.shape)?;
                if cache.is_cross {
                    return Ok(self.state_for(input, ty));
                }
                let value = self.ir.add_value(&input.name, ty, Origin::Input);
                past.growing.insert(value, cache.axis);
                return Ok(value);
            }
        };
        let value = inputs(&mut self.ir).cast(value, dtype)?;
        past.growing.extend((role == Role::Mask).then_some((value, 1)));
        Ok(value)
    }

    fn state_for(&mut self, input: &'a ValueInfo, ty: Type) -> ValueId {
        *self.state.entry(&input.name).or_insert_with(|| self.ir.add_value(&input.name, ty, Origin::State))
    }

    /// Has a decoder without a past write all that decode reads, from the cache's start.
    fn fill_caches(&mut self, names: &Names, step: Step<'_>) -> Result<()> {
        let mut writes = Vec::new();
        for cache in &self.caches {
            let state = self.state.get(&*cache.past.name).filter(|&&state| self.ir.is_used(state));
            writes.extend(
                state.map(|&state| {
                    Ok((state, names.get("output", &cache.present)?, cache.axis, cache.is_cross))
                }),
            );
        }
        let kept = self.state.get("encoder_hidden_states").filter(|&&state| self.ir.is_used(state));
        writes.extend(kept.zip(self.encoded).map(|(&state, (_, encoded))| Ok((state, encoded, 1, true))));
        for (state, mut entries, axis, is_cross) in writes.into_iter().collect::<Result<Vec<_>>>()? {
            let provenance = self.ir.beside(entries, &Provenance::default());
            let provenance = Provenance { name: format!("write {}", self.ir[state].name), ..provenance };
            let emit = &mut (&mut self.ir, provenance);
            if !is_cross && self.plan.pads_at_end() {
                let shape = emit.shape(entries);
                ensure!(
                    shape.get(axis) == Some(&step.new),
                    "the new keys and values",
                    "have the shape {shape:?}"
                );
                let batch = self.plan.batch;
                let outer = shape[..axis].iter().product::<usize>();
                let framed = emit.reshaped(
                    entries,
                    &[batch, outer / batch, step.new, shape[axis + 1..].iter().product()],
                )?;
                let by_token = emit.moved(framed, 2, 1)?;
                let aligned = step.aligned_at_end(emit, by_token, step.new)?;
                entries = emit.moved(aligned, 1, 2).and_then(|framed| emit.reshaped(framed, &shape))?;
            }
            let slots = emit.iota(emit.shape(entries).get(axis).copied().unwrap_or(0), 0)?;
            let entries = emit.cast(entries, emit.dtype(state))?;
            let written = emit.add(WriteCache { axis }, &[state, slots, entries])?;
            self.keep(PREFILL, written);
        }
        Ok(())
    }

    fn extend_caches(&mut self, names: &Names, step: Step<'_>, tokens: ValueId, past: &Past) -> Result<()> {
        let mut joins = Vec::new();
        for number in 0..self.caches.len() {
            let Cache { past: input, ref present, is_cross: false, axis } = self.caches[number] else {
                continue;
            };
            let join = ring::find_join(
                &self.ir,
                names.get("input", &input.name)?,
                names.get("output", present)?,
                axis,
            )?;
            let ty = self.ir[self.ir[join].outputs()[0]].ty.clone();
            joins.push((join, self.state_for(input, ty), axis));
        }
        // Pruning would take what the rewrites still need.
        let first_kept = self.ir.outputs().len();
        [past.length, past.is_token].into_iter().for_each(|value| self.keep(step.entry, value));
        self.ir.prune();
        let masks_itself = self.plan.model.has(Role::Mask);
        ring::rewrite(&mut self.ir, &joins, step, (!masks_itself).then_some(past.is_token))?;
        self.ir.take_outputs(first_kept);
        self.ir.prune();
        if let Some(&input) =
            past.growing.keys().filter(|&&value| self.ir.is_input(value) && self.ir.is_used(value)).min()
        {
            return Err(crate::Error::invalid(
                format!("input `{}`", self.ir[input].name),
                "is used for more than attention",
            ));
        }
        positions::follow_tokens(&mut self.ir, past, tokens, step)
    }
}

/// Adds the nodes that make a decoder's inputs.
fn inputs(ir: &mut Ir) -> (&mut Ir, Provenance) {
    (ir, Provenance { name: "mask and positions".into(), ..Provenance::default() })
}
