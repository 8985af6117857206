//! The order in which a function's values are computed.
//!
//! A reduction needs every column before anything can use it, so a function takes one pass over the row for each
//! round of reductions, and a last pass that stores. A pass computes afresh what it needs of each column.

use super::{Function, Id, Node, Scope};

/// What a pass does for each column.
#[derive(Debug, PartialEq)]
pub enum Step {
    Value(Id),
    /// The `carried` variables take their initial values. Each turn computes the `body`, and then advances them.
    Loop {
        counter: Id,
        carried: Vec<Id>,
        body: Vec<Id>,
    },
}

#[derive(Debug, PartialEq)]
pub struct Pass {
    /// Values that are the same for the whole row. They are computed first, and later passes use them too.
    pub before: Vec<Id>,
    /// The rest of the pass may be skipped for a row in which this is false.
    pub live: Option<Id>,
    pub steps: Vec<Step>,
    /// The sums and maxima that it yields. The last pass has none, and stores the outputs.
    pub reductions: Vec<Id>,
}

impl Function {
    /// For a reduction, the condition under which it is live.
    fn reduction(&self, id: Id) -> Option<Option<Id>> {
        match self.values[id].node {
            Node::Sum { live, .. } | Node::Maximum { live, .. } => Some(live),
            _ => None,
        }
    }

    /// The values that `roots` are made from, themselves included, in order. The search stops at `known` ones.
    fn needed(&self, mut roots: Vec<Id>, known: &[bool]) -> Vec<Id> {
        let mut found = vec![false; self.values.len()];
        while let Some(id) = roots.pop() {
            if !known[id] && !std::mem::replace(&mut found[id], true) {
                roots.extend(self.values[id].node.operands());
            }
        }
        (0..found.len()).filter(|&id| found[id]).collect()
    }

    pub fn passes(&self) -> Vec<Pass> {
        let written: Vec<Id> = self.arrays.iter().flat_map(|array| array.written).copied().collect();
        let (mut known, mut passes) = (vec![false; self.values.len()], Vec::new());
        loop {
            let is_ready = |&id: &Id| {
                let operands = self.needed(self.values[id].node.operands(), &known);
                operands.into_iter().all(|operand| self.reduction(operand).is_none())
            };
            let mut reductions = self.needed(written.clone(), &known);
            reductions.retain(|id| self.reduction(*id).is_some() && is_ready(id));
            let Some(live) = reductions.first().and_then(|&first| self.reduction(first)) else {
                passes.push(self.pass(written, None, reductions, &mut known));
                return passes;
            };
            reductions.retain(|&id| self.reduction(id) == Some(live));
            let roots = reductions.iter().flat_map(|&id| self.values[id].node.operands()).collect();
            passes.push(self.pass(roots, live, reductions, &mut known));
        }
    }

    fn pass(&self, roots: Vec<Id>, live: Option<Id>, reductions: Vec<Id>, known: &mut [bool]) -> Pass {
        let (mut before, mut steps, mut looped) = (Vec::new(), Vec::new(), Vec::new());
        for id in self.needed(roots, known) {
            let value = &self.values[id];
            if value.looped {
                looped.push(id);
            } else if value.scope != Scope::Column {
                before.push(id);
            } else {
                // A loop runs just before its first result is taken, and so after all that it takes from outside.
                if matches!(value.node, Node::Snapshot(_)) && !looped.is_empty() {
                    let counter = looped.remove(0);
                    let is_carried = |&id: &Id| matches!(self.values[id].node, Node::Carried { .. });
                    let (carried, body) = looped.drain(..).partition(is_carried);
                    steps.push(Step::Loop { counter, carried, body });
                }
                steps.push(Step::Value(id));
            }
        }
        before.iter().chain(&reductions).for_each(|&id| known[id] = true);
        Pass { before, live, steps, reductions }
    }

    /// The initial and the next value of a loop's variable.
    pub fn carried(&self, variable: Id) -> [Id; 2] {
        let Node::Carried { initial, next, .. } = self.values[variable].node else {
            unreachable!("value {variable} of {self:?} is no variable of a loop")
        };
        [initial, next]
    }
}
