//! The values of a template, which are Python's.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Context, Error, Result, anyhow, bail};

use super::budget::Budget;
use super::syntax::{Macro, Name};

/// What an item of a container counts for in a `Budget`, beside its text.
pub const ITEM: usize = 32;

#[derive(Clone)]
pub enum Value {
    /// What a missing name gives. It prints as nothing and iterates as empty, and most other uses are errors.
    Undefined(Name),
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    /// Text that is marked as safe for HTML. Plain text that is added to it gets escaped.
    Markup(Rc<str>),
    Sequence(Kind, Rc<Items<Value>>),
    Dict(Rc<Items<(Value, Value)>>),
    /// What `map`, `select` and their kin give. It is always true, has no length, and is used up by reading it.
    Generator(Rc<Cursor>),
    Cycler(Rc<Cursor>),
    Joiner(Rc<Cursor>),
    /// These two can change, so the renderer holds them, and a value is an index.
    Namespace(usize),
    Loop(usize),
    /// A macro, and the scope that defines it.
    Macro(Rc<Macro>, usize),
    Function(&'static str),
    Method(Rc<Value>, &'static str),
    /// The variable `self`, whose attributes are the template's blocks.
    Blocks,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    List,
    Tuple,
    /// A pair from `groupby`, with the attributes `grouper` and `list`.
    Group,
    Bytes,
    /// With its start, stop and step.
    Range([i64; 3]),
    /// What a dict's method of this name gives. It cannot be indexed.
    View(&'static str),
}

/// The contents of a container. Its size and depth are kept, since containers may share their parts.
pub struct Items<T> {
    pub all: Vec<T>,
    size: usize,
    depth: usize,
}

/// Items, and how far they have been read.
pub struct Cursor {
    pub items: Rc<Items<Value>>,
    pub place: Cell<usize>,
    /// Python computes a generator's items when they are read. So the error that ended them waits until then.
    failure: Option<String>,
}

impl Items<Value> {
    fn new(all: Vec<Value>) -> Rc<Self> {
        let (size, depth) = measure(all.iter());
        Rc::new(Self { all, size, depth })
    }
}

impl Items<(Value, Value)> {
    pub fn get(&self, key: &Value) -> Option<&Value> {
        self.all.iter().find(|(other, _)| other == key).map(|(_, value)| value)
    }
}

fn measure<'a>(parts: impl Iterator<Item = &'a Value>) -> (usize, usize) {
    parts.fold((0, 1), |(size, depth), part| {
        (size.saturating_add(ITEM + part.size()), depth.max(part.depth() + 1))
    })
}

impl Cursor {
    pub fn new(items: Vec<Value>) -> Rc<Self> {
        Rc::new(Self { items: Items::new(items), place: Cell::new(0), failure: None })
    }

    /// Uses up at most `count` items.
    pub fn read(&self, count: usize) -> Result<&[Value]> {
        let rest = &self.items.all[self.place.get()..];
        if let Some(failure) = self.failure.as_ref().filter(|_| count > rest.len()) {
            bail!("{failure}");
        }
        let read = &rest[..count.min(rest.len())];
        self.place.set(self.place.get() + read.len());
        Ok(read)
    }
}

/// Python's `str.isspace`, which takes four control characters more than Unicode does.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1C'..='\x1F').contains(&character)
}

impl Value {
    pub fn sequence(kind: Kind, items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::Sequence(kind, Items::new(items.into_iter().map(Into::into).collect()))
    }

    pub fn list(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::sequence(Kind::List, items)
    }

    pub fn tuple(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::sequence(Kind::Tuple, items)
    }

    /// A key that comes again keeps its first place and takes the last value.
    pub fn dict(pairs: Vec<(Self, Self)>, budget: &Budget) -> Result<Self> {
        let (size, depth) = measure(pairs.iter().flat_map(|(key, value)| [key, value]));
        // A key is found by comparing it with every other.
        let size = size.saturating_add(pairs.len().saturating_mul(pairs.len()));
        budget.spend(size)?;
        let mut all: Vec<(Self, Self)> = Vec::new();
        for (key, value) in pairs {
            match all.iter_mut().find(|(other, _)| *other == key) {
                Some(pair) => pair.1 = value,
                None => all.push((key, value)),
            }
        }
        Ok(Self::Dict(Rc::new(Items { all, size, depth })))
    }

    /// A generator of the items that `fill` pushes.
    pub fn generator(fill: impl FnOnce(&mut Vec<Self>) -> Result<()>) -> Self {
        let mut items = Vec::new();
        let failure = fill(&mut items).err().map(|error| format!("{error:#}"));
        Self::Generator(Rc::new(Cursor { items: Items::new(items), place: Cell::new(0), failure }))
    }

    /// The work of reading all of it.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Markup(text) => text.len(),
            Self::Sequence(_, items) => items.size,
            Self::Dict(pairs) => pairs.size,
            Self::Generator(cursor) | Self::Cycler(cursor) | Self::Joiner(cursor) => cursor.items.size,
            Self::Method(owner, _) => owner.size(),
            _ => 0,
        }
    }

    pub fn depth(&self) -> usize {
        match self {
            Self::Sequence(_, items) => items.depth,
            Self::Dict(pairs) => pairs.depth,
            Self::Generator(cursor) | Self::Cycler(cursor) | Self::Joiner(cursor) => cursor.items.depth,
            Self::Method(owner, _) => owner.depth(),
            _ => 0,
        }
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Text(text) | Self::Markup(text) => !text.is_empty(),
            Self::Sequence(_, items) => !items.all.is_empty(),
            Self::Dict(pairs) => !pairs.all.is_empty(),
            _ => self.as_float() != Some(0.0),
        }
    }

    pub fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    pub fn is_markup(&self) -> bool {
        matches!(self, Self::Markup(_))
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Bool(truth) => Some(truth.into()),
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(number) = *self { Some(number) } else { self.as_int().map(|number| number as f64) }
    }

    pub fn str(&self) -> Result<&str> {
        self.as_str().ok_or_else(|| self.is_not("a string"))
    }

    pub fn int(&self) -> Result<i64> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    pub fn float(&self) -> Result<f64> {
        self.as_float().ok_or_else(|| self.is_not("a number"))
    }

    pub fn pairs(&self) -> Result<&[(Self, Self)]> {
        if let Self::Dict(pairs) = self { Ok(&pairs.all) } else { Err(self.is_not("a dict")) }
    }

    /// `text` as markup if this value is markup, and as plain text otherwise.
    pub fn like(&self, text: impl Into<Rc<str>>) -> Self {
        if self.is_markup() { Self::Markup(text.into()) } else { Self::Text(text.into()) }
    }

    pub fn length(&self) -> Result<usize> {
        match self {
            Self::Undefined(_) => Some(0),
            Self::Sequence(_, items) => Some(items.all.len()),
            Self::Dict(pairs) => Some(pairs.all.len()),
            _ => self.as_str().map(|text| text.chars().count()),
        }
        .with_context(|| format!("{} has no length", self.describe()))
    }

    pub fn iterate(&self) -> Result<Vec<Self>> {
        Ok(match self {
            Self::Undefined(_) => Vec::new(),
            Self::Text(text) | Self::Markup(text) => text.chars().map(Self::from).collect(),
            Self::Sequence(_, items) => items.all.clone(),
            Self::Dict(pairs) => pairs.all.iter().map(|(key, _)| key.clone()).collect(),
            Self::Generator(cursor) => cursor.read(usize::MAX)?.to_vec(),
            _ => return Err(self.is_not("iterable")),
        })
    }

    /// The pairs of a dict, or of anything whose items are pairs.
    pub fn iterate_pairs(&self) -> Result<Vec<(Self, Self)>> {
        if let Self::Dict(pairs) = self {
            return Ok(pairs.all.clone());
        }
        let pair = |item: Self| <[Self; 2]>::try_from(item.iterate()?).map_err(|_| item.is_not("a pair"));
        self.iterate()?.into_iter().map(|item| Ok(pair(item)?.into())).collect()
    }

    /// Refuses an undefined value.
    pub fn defined(&self) -> Result<&Self> {
        if self.is_undefined() { Err(self.is_not("defined")) } else { Ok(self) }
    }

    pub fn is_not(&self, expected: &str) -> Error {
        match self {
            Self::Undefined(name) => anyhow!("`{name}` is undefined"),
            _ => anyhow!("{} is not {expected}", self.describe()),
        }
    }

    pub fn describe(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "an undefined value",
            Self::None => "none",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Text(_) | Self::Markup(_) => "a string",
            Self::Sequence(Kind::List, _) => "a list",
            Self::Sequence(Kind::Tuple | Kind::Group, _) => "a tuple",
            Self::Sequence(..) => "a sequence",
            Self::Dict(_) => "a dict",
            Self::Generator(_) => "a generator",
            Self::Namespace(_) => "a namespace",
            Self::Loop(_) => "a loop",
            Self::Macro(..) | Self::Function(_) | Self::Method(..) | Self::Joiner(_) => "a function",
            Self::Cycler(_) | Self::Blocks => "an object",
        }
    }
}

impl From<bool> for Value {
    fn from(truth: bool) -> Self {
        Self::Bool(truth)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Int(count as i64)
    }
}

impl From<char> for Value {
    fn from(character: char) -> Self {
        Self::from(&*character.encode_utf8(&mut [0; 4]))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<(Self, Self)> for Value {
    fn from(pair: (Self, Self)) -> Self {
        Self::tuple(<[Self; 2]>::from(pair))
    }
}
