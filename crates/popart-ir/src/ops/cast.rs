//! Cast, CastLike and BitCast.

use poplar_sim::{Narrowing, PowerRounding};

use super::Fused;
use super::prelude::*;
use crate::ElementType;
use crate::onnx::tensor::TYPE_NAMES;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Cast", 1, Any, import),
    operator("CastLike", 15, Any, |node| {
        let like = node.input(1)?;
        convert(node, node.dtype(like))
    }),
    operator("BitCast", 26, Any, |node| {
        let x = node.input(0)?;
        let to = required("to", node.element_type("to")?)?;
        ensure!(
            node.dtype(x).bits() == to.bits(),
            "attribute `to`",
            "{to} is not as wide as {}",
            node.dtype(x)
        );
        Ok(vec![node.precisely(|node| {
            if to == DType::Bool { node.cast(x, to) } else { node.add(BitCast { to }, &[x]) }
        })?])
    })
    .without_gradient(),
];

fn import(node: &mut Import<'_>) -> Values {
    let number = if node.opset() < 6 {
        let name = required("to", node.string("to")?)?;
        let position = TYPE_NAMES.iter().position(|known| known.eq_ignore_ascii_case(&name));
        position.ok_or_else(|| Error::invalid(format!("element type {name}"), "does not exist"))? as i64
    } else {
        required("to", node.int("to")?)?
    };
    let to = node.on_device(ElementType::from_onnx(number)?);
    convert(node, to)
}

fn convert(node: &mut Import<'_>, to: DType) -> Values {
    use PowerRounding::{Down, Nearest, Up};
    let usual = Narrowing::usual(to);
    let narrowing = Narrowing {
        saturates: node.flag("saturate", true)? && usual.saturates,
        power: node.choice("round_mode", &[("up", Up), ("down", Down), ("nearest", Nearest)])?,
    };
    let x = node.input(0)?;
    let x = super::integer_product::exact_sums(node, x).filter(|_| to.is_real()).unwrap_or(x);
    if to.is_narrow() && narrowing != usual {
        return Ok(vec![node.add(Fused::named("Cast", arg(0).cast_with(to, narrowing)), &[x])?]);
    }
    Ok(vec![node.add(Cast { to }, &[x])?])
}

#[derive(Debug)]
pub(crate) struct Cast {
    pub to: DType,
}

impl Op for Cast {
    fn kind(&self) -> &'static str {
        "Cast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(self.to, &inputs[0].shape)])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|_, _, gradient| Ok(gradient))
    }

    fn linearity(&self, inputs: &[&Type]) -> Linearity {
        if self.is_view(inputs) || (inputs[0].dtype.is_float() && self.to.is_float()) {
            Linearity::InAll
        } else {
            Linearity::None
        }
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![if self.is_view(&site.inputs) {
            inputs[0].clone()
        } else {
            popops::cast(cx, &inputs[0], self.to)?
        }])
    }

    fn is_view(&self, inputs: &[&Type]) -> bool {
        inputs[0].dtype == self.to
    }

    fn expr(&self, _: usize) -> Option<Expr> {
        Some(arg(0).cast(self.to))
    }

    fn halved(&self) -> Option<Arc<dyn Op>> {
        (self.to == DType::F32).then(|| Arc::new(Self { to: DType::F16 }) as _)
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        self.is_view(inputs)
    }
}

#[derive(Debug)]
struct BitCast {
    to: DType,
}

impl Op for BitCast {
    fn kind(&self) -> &'static str {
        "BitCast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(self.to, &inputs[0].shape)])
    }

    fn passes_gradient(&self) -> bool {
        false
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        Axes::broadcast(inputs, outputs[0], 0)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::bit_cast(cx, &inputs[0], self.to)?])
    }
}
