//! What an operator's importer sees of its node.

use std::cell::Cell;
use std::rc::Rc;

use tensorlift_builder::{Array, Builder, DType, Dim, Tensor};

use crate::attribute::FromAttribute;
use crate::element::{ElementType, Narrow};
use crate::error::{Quoted, Result, ensure, invalid, unsupported};
use crate::import::Importer;
use crate::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};
use crate::scope::Scope;
use crate::value::{Outputs, Typed, Value};
use crate::{Error, table, tensor};

/// A node with its operands.
///
/// The node is refused if its importer leaves an input or an attribute unread, so that nothing in a
/// model is ignored silently. An importer need not check the builder's error: it fails the node too.
pub struct Node<'g> {
    scope: Rc<Scope<'g>>,
    proto: &'g NodeProto,
    /// Each with whether it has been read.
    inputs: Vec<(Value<'g>, Cell<bool>)>,
    attributes: Vec<(&'g str, &'g AttributeProto, Cell<bool>)>,
    /// The narrow type of the elements that [`Node::data`] gave.
    moved: Cell<Option<&'static Narrow>>,
}

impl<'g> Node<'g> {
    pub fn new(scope: Rc<Scope<'g>>, proto: &'g NodeProto) -> Result<Self> {
        let input = |name: &'g String| {
            let value = if name.is_empty() {
                Value::Absent
            } else {
                scope.lookup(name)?
            };
            Ok((value, Cell::new(false)))
        };
        let inputs = proto.input.iter().map(input).collect::<Result<_>>()?;
        let passed = scope.call.as_ref().map_or(&[][..], |call| &call.attributes);
        let attribute = |attribute: &'g AttributeProto| {
            let value = match attribute.ref_attr_name.as_str() {
                "" => attribute,
                reference => passed.iter().find(|(name, _)| *name == reference)?.1,
            };
            Some((attribute.name.as_str(), value, Cell::new(false)))
        };
        let attributes = proto.attribute.iter().filter_map(attribute).collect();
        Ok(Node {
            scope,
            proto,
            inputs,
            attributes,
            moved: Cell::new(None),
        })
    }

    /// Checks that everything was read, and gives the outputs their element types.
    pub fn finish(&self, Outputs(mut outputs): Outputs<'g>) -> Result<Vec<Value<'g>>> {
        if let Some((name, ..)) = self.attributes.iter().find(|(.., read)| !read.get()) {
            return Err(unsupported!(
                "the attribute {} is not supported",
                Quoted(name)
            ));
        }
        if let Some(position) = (0..self.inputs.len())
            .find(|&position| self.has(position) && !self.inputs[position].1.get())
        {
            return Err(unsupported!("input {position} is not supported"));
        }
        for output in &mut outputs {
            if let Value::Tensor(Typed { tensor, .. }) = output {
                *tensor = tensor.with_short_extents();
            }
        }
        if let Some(narrow) = self.moved.get() {
            for output in &mut outputs {
                *output = Typed::new(output.tensor()?, Some(narrow)).into();
            }
        }
        Ok(outputs)
    }

    pub fn importer(&self) -> &Importer<'g> {
        &self.scope.importer
    }

    pub fn builder(&self) -> &'g Builder {
        self.importer().builder
    }

    /// The opset of the operator's domain.
    pub fn opset(&self) -> i64 {
        self.importer()
            .opset(self.proto, self.scope.function())
            .unwrap_or(1)
    }

    /// How many inputs are listed, with those that are left blank.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// How many outputs are listed, with those that are left blank.
    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Whether the node names this output.
    pub fn wants(&self, position: usize) -> bool {
        self.proto
            .output
            .get(position)
            .is_some_and(|name| !name.is_empty())
    }

    /// The name of an output, which is empty if it is not listed.
    pub fn output_name(&self, position: usize) -> &'g str {
        self.proto.output.get(position).map_or("", String::as_str)
    }

    /// Whether this input is given.
    pub fn has(&self, position: usize) -> bool {
        !matches!(self.inputs.get(position), None | Some((Value::Absent, _)))
    }

    /// An input of any kind. One that is not given is [`Value::Absent`].
    pub fn value(&self, position: usize) -> Value<'g> {
        self.inputs
            .get(position)
            .map_or(Value::Absent, |(value, read)| {
                read.set(true);
                value.clone()
            })
    }

    /// The inputs from `first` on.
    pub fn values_from(&self, first: usize) -> Vec<Value<'g>> {
        (first..self.input_count())
            .map(|position| self.value(position))
            .collect()
    }

    /// A tensor whose elements may be narrow.
    pub fn typed(&self, position: usize) -> Result<Typed<'g>> {
        ensure!(self.has(position), "input {position} is missing");
        self.value(position).typed()
    }

    /// A tensor to compute with.
    pub fn input(&self, position: usize) -> Result<Tensor<'g>> {
        self.typed(position)?.plain()
    }

    pub fn optional(&self, position: usize) -> Result<Option<Tensor<'g>>> {
        self.has(position).then(|| self.input(position)).transpose()
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[Tensor<'g>; N]> {
        let mut tensors = [self.input(0)?; N];
        for (position, tensor) in tensors.iter_mut().enumerate() {
            *tensor = self.input(position)?;
        }
        Ok(tensors)
    }

    /// A tensor whose elements are only moved. If they are narrow, so are those of the outputs.
    pub fn data(&self, position: usize) -> Result<Tensor<'g>> {
        let Typed { tensor, element } = self.typed(position)?;
        self.moved.set(element.narrow());
        Ok(tensor)
    }

    /// An input with one element, as a scalar. An input without elements counts as not given.
    pub fn scalar(&self, position: usize) -> Result<Option<Tensor<'g>>> {
        Ok(self
            .optional(position)?
            .filter(|x| x.element_count() != 0)
            .map(Tensor::as_scalar))
    }

    /// A list of integers whose length is known when compiling. The integers need not be.
    pub fn list(&self, position: usize) -> Result<Tensor<'g>> {
        let list = self.input(position)?;
        match list.element_count().as_usize() {
            Some(0) => Ok(self.builder().dims(DType::I64, &[])),
            Some(_) => Ok(list),
            None => Err(self.unsettled(position, "the length of a list")),
        }
    }

    /// Integers, such as axes, that must be known when compiling.
    pub fn known_integers(&self, position: usize) -> Result<Option<Vec<i64>>> {
        if !self.has(position) {
            return Ok(None);
        }
        let known = self
            .list(position)?
            .as_dims()
            .and_then(|dims| dims.iter().map(Dim::as_constant).collect());
        known
            .map(Some)
            .ok_or_else(|| self.unsettled(position, "each axis and rank"))
    }

    /// One integer that must be known when compiling.
    pub fn known_integer(&self, position: usize) -> Result<Option<i64>> {
        match self.known_integers(position)?.as_deref() {
            None => Ok(None),
            Some(&[only]) => Ok(Some(only)),
            Some(list) => Err(invalid!(
                "input {position} must hold one integer, found {list:?}"
            )),
        }
    }

    /// Refuses the node because `what` depends on the run through an input.
    pub fn unsettled(&self, position: usize, what: &str) -> Error {
        self.scope.unsettled(
            self.proto.input.get(position).map_or("", String::as_str),
            what,
        )
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&'g str, &'g AttributeProto)> {
        self.attributes
            .iter()
            .map(|&(name, attribute, _)| (name, attribute))
    }

    pub fn optional_attr<T: FromAttribute<'g>>(&self, name: &str) -> Result<Option<T>> {
        let Some(attribute) = self.raw_attr(name) else {
            return Ok(None);
        };
        let wrong = || invalid!("the attribute `{name}` must be {}", T::EXPECTED);
        T::from_attribute(attribute).map(Some).ok_or_else(wrong)
    }

    pub fn attr<T: FromAttribute<'g>>(&self, name: &str) -> Result<T> {
        self.optional_attr(name)?
            .ok_or_else(|| invalid!("the attribute `{name}` is missing"))
    }

    pub fn attr_or<T: FromAttribute<'g>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional_attr(name)?.unwrap_or(default))
    }

    /// Accepts an attribute that cannot change the result.
    pub fn ignore(&self, name: &str) {
        self.raw_attr(name);
    }

    /// Accepts an integer attribute only with its default value.
    pub fn expect_default(&self, name: &str, default: i64) -> Result<()> {
        match self.attr_or(name, default)? {
            value if value == default => Ok(()),
            value => Err(unsupported!(
                "the attribute `{name}` is not supported with the value {value}"
            )),
        }
    }

    /// The first output of a standard operator that has this node's attributes and these inputs.
    pub fn as_standard(&self, name: &str, opset: i64, inputs: Vec<Value<'g>>) -> Result<Value<'g>> {
        let translate = table::find(table::STANDARD_DOMAIN, name, opset)
            .ok_or_else(|| invalid!("opset {opset} has no {name}"))?;
        let inner = Node {
            scope: self.scope.clone(),
            proto: self.proto,
            inputs: inputs
                .into_iter()
                .map(|input| (input, Cell::new(false)))
                .collect(),
            attributes: self.attributes.clone(),
            moved: Cell::new(None),
        };
        let first = translate(&inner)?.0.swap_remove(0);
        for (own, lent) in self.attributes.iter().zip(&inner.attributes) {
            own.2.set(lent.2.get());
        }
        Ok(first)
    }

    fn raw_attr(&self, name: &str) -> Option<&'g AttributeProto> {
        let (_, attribute, read) = self.attributes.iter().find(|(other, ..)| *other == name)?;
        read.set(true);
        Some(attribute)
    }

    /// The option that a string attribute names. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let chosen = self.attr_or(name, "")?;
        let option = options
            .iter()
            .find(|(option, _)| chosen.is_empty() || option.eq_ignore_ascii_case(chosen));
        option.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<&str> = options.iter().map(|&(option, _)| option).collect();
            invalid!(
                "the attribute `{name}` must be one of {}, found {}",
                names.join(", "),
                Quoted(chosen)
            )
        })
    }

    /// The element type that an attribute names. 0 names none.
    pub fn element_attr(&self, name: &str) -> Result<Option<ElementType>> {
        self.optional_attr(name)?
            .filter(|&code: &i64| code != 0)
            .map(ElementType::from_code)
            .transpose()
    }

    /// Like [`Node::element_attr`], for a type that is not narrow.
    pub fn dtype_attr(&self, name: &str, default: DType) -> Result<DType> {
        match self.element_attr(name)?.unwrap_or(default.into()) {
            ElementType::Plain(dtype) => Ok(dtype),
            narrow => Err(invalid!("the attribute `{name}` cannot be {narrow}")),
        }
    }

    pub fn tensor_attr(&self, name: &str) -> Result<Option<(Array, ElementType)>> {
        let proto: Option<&TensorProto> = self.optional_attr(name)?;
        proto
            .map(|proto| tensor::decode(proto, &self.importer().external))
            .transpose()
    }

    /// Translates a subgraph at the builder's present place, and gives its outputs.
    pub fn subgraph(
        &self,
        graph: &'g GraphProto,
        arguments: Vec<Value<'g>>,
    ) -> Result<Vec<Value<'g>>> {
        self.builder().status()?;
        self.scope.subgraph(graph, arguments)
    }
}
