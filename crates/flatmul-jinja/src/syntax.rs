//! The tree of a template. A run of operators or filters is a list, so a long one does not make the tree deep.

use std::collections::HashMap;
use std::rc::Rc;

use super::value::Value;

pub type Name = Rc<str>;
/// Statements, each with its line.
pub type Body = Vec<(Statement, usize)>;

pub struct Template {
    pub body: Body,
    /// Each `{% block %}`, as a macro without parameters.
    pub blocks: HashMap<Name, Rc<Macro>>,
}

pub enum Statement {
    Data(Rc<str>),
    Print(Vec<Expression>),
    /// The first body whose condition holds is run. The condition of `else` is true.
    If(Vec<(Expression, Body)>),
    For(Rc<For>),
    Set(Target, Expression),
    /// The body's text goes through the filters, and then to the target of `set` or, for `filter`, to the output.
    Capture(Option<Target>, Vec<Suffix>, Body),
    With(Vec<(Target, Expression)>, Body),
    Autoescape(Expression, Body),
    Macro(Rc<Macro>),
    /// The expression is a call, which gets the macro as `caller`.
    Call(Expression, Rc<Macro>),
    /// A scoped block sees the variables around it.
    Block {
        block: Rc<Macro>,
        is_scoped: bool,
    },
    Break,
    Continue,
    /// A tag that loads another template. It is an error only if it is reached.
    Load,
}

pub struct For {
    pub target: Target,
    pub items: Expression,
    pub condition: Option<Expression>,
    pub is_recursive: bool,
    pub body: Body,
    pub otherwise: Body,
}

pub struct Macro {
    pub name: Name,
    /// Each with its default.
    pub parameters: Vec<(Name, Option<Expression>)>,
    pub body: Body,
    /// A macro takes further arguments only if its body names `varargs` or `kwargs`.
    pub takes_varargs: bool,
    pub takes_kwargs: bool,
}

pub enum Target {
    Variable(Name),
    /// An attribute of a namespace.
    Attribute(Name, Name),
    Tuple(Vec<Target>),
}

pub enum Expression {
    Constant(Value),
    Variable(Name),
    List(Vec<Expression>),
    Tuple(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    /// `not`, `-` or `+`.
    Unary(&'static str, Box<Expression>),
    /// Arithmetic, `~`, `and` or `or`, from left to right.
    Operations(Box<Expression>, Vec<(&'static str, Expression)>),
    /// Each operand is compared with the next, as in `a < b < c`.
    Comparisons(Box<Expression>, Vec<(&'static str, Expression)>),
    /// The condition, the value if it holds, and the value if not.
    Conditional(Box<[Expression; 3]>),
    Suffixes(Box<Expression>, Vec<Suffix>),
}

pub enum Suffix {
    Attribute(Name),
    Item(Expression),
    /// The start, the stop and the step.
    Slice(Box<[Expression; 3]>),
    Call(Vec<Argument>),
    Filter(Name, Vec<Argument>),
    Test {
        name: Name,
        arguments: Vec<Argument>,
        is_negated: bool,
    },
}

pub enum Argument {
    Positional(Expression),
    Keyword(Name, Expression),
    /// `*items`.
    Positionals(Expression),
    /// `**pairs`.
    Keywords(Expression),
}
