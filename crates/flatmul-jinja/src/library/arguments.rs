//! The arguments of a call.

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use super::Value;
use crate::syntax::Name;

#[derive(Clone, Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub keywords: IndexMap<Name, Value>,
}

/// What a call gives for one parameter. Except in `required` and `or`, none counts as giving nothing.
pub struct Parameter {
    name: &'static str,
    value: Option<Value>,
}

impl Arguments {
    /// Matches the arguments to the parameters of these names, as Python does.
    pub fn bind<const N: usize>(self, names: [&'static str; N]) -> Result<[Parameter; N]> {
        ensure!(
            self.positional.len() <= N,
            "{} arguments are given, and {N} are taken",
            self.positional.len()
        );
        let mut positional = self.positional.into_iter();
        let mut parameters = names.map(|name| Parameter { name, value: positional.next() });
        for (name, value) in self.keywords {
            let free =
                parameters.iter_mut().find(|parameter| *parameter.name == *name && parameter.value.is_none());
            free.with_context(|| format!("the argument `{name}` is unknown, or given twice"))?.value =
                Some(value);
        }
        Ok(parameters)
    }

    pub fn one(self, name: &'static str) -> Result<Parameter> {
        self.bind([name]).map(|[parameter]| parameter)
    }

    /// Removes the first positional argument.
    pub fn shift(&mut self) -> Option<Value> {
        (!self.positional.is_empty()).then(|| self.positional.remove(0))
    }

    pub fn keyword_pairs(&self) -> Vec<(Value, Value)> {
        self.keywords.iter().map(|(name, value)| (Value::Text(name.clone()), value.clone())).collect()
    }

    pub fn size(&self) -> usize {
        let values = self.positional.iter().chain(self.keywords.values());
        values.fold(0, |size, value| size.saturating_add(1 + value.size()))
    }
}

impl Parameter {
    pub fn required(&self) -> Result<&Value> {
        self.value.as_ref().with_context(|| format!("the argument `{}` is missing", self.name))
    }

    pub fn or(&self, default: Value) -> Value {
        self.value.clone().unwrap_or(default)
    }

    pub fn given(&self) -> Option<&Value> {
        self.value.as_ref().filter(|value| !matches!(value, Value::None))
    }

    pub fn is_true(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    pub fn is_true_or_absent(&self) -> bool {
        self.value.as_ref().is_none_or(Value::is_true)
    }

    pub fn str(&self) -> Result<Option<&str>> {
        self.given().map(Value::str).transpose()
    }

    pub fn int(&self) -> Result<Option<i64>> {
        self.given().map(Value::int).transpose()
    }

    /// A width or a count, where a negative one acts as zero.
    pub fn size_or(&self, default: usize) -> Result<usize> {
        Ok(self.int()?.map_or(default, |size| size.max(0) as usize))
    }

    /// How often to do something, where a negative number or none at all means no limit.
    pub fn limit(&self) -> Result<usize> {
        Ok(self.int()?.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX))
    }
}
