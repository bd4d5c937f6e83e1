//! Decides claims such as "this type can read that one", which depend on each other and may do so in circles.
//!
//! A claim holds unless it is refuted, which is the right answer for recursive types because every value is finite.
//! Each claim is examined once and nothing recurses, so the work is bounded and the stack stays shallow.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::hash::Hash;

use crate::abbreviate;
use crate::limits::{MAX_COMPARISON_STEPS, MAX_INCOMPATIBILITIES};

/// One reason why a reader could not read a writer's data.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Incompatibility {
    /// The field, such as `Order.lines[].price`. It is empty if the reason concerns the whole schema.
    pub path: String,
    pub reason: String,
}

impl fmt::Display for Incompatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_str() {
            "" => f.write_str(&self.reason),
            path => write!(f, "{path}: {}", self.reason),
        }
    }
}

/// A format's rules of compatibility.
pub(crate) trait Rules {
    type Claim: Clone + Eq + Hash;

    /// States everything that must be true for `claim` to hold.
    fn examine(&self, claim: &Self::Claim, needs: &mut Needs<Self::Claim>);
}

/// How a path goes on from one claim to the next.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    Here,
    Field(&'a str),
    /// The items of an array.
    Items,
    /// The values of a map, or the properties that have no name in the schema.
    Values,
}

/// What a claim depends on.
pub(crate) struct Needs<C> {
    needs: Vec<Need<C>>,
    steps: usize,
    /// Paths and reasons are written only when a refuted claim is examined again for its explanation.
    explaining: bool,
}

struct Need<C> {
    /// One of these must hold. The last is the one that explains a failure, unless there is a `reason`.
    options: Vec<C>,
    step: String,
    reason: Option<String>,
}

impl<C> Needs<C> {
    pub fn require(&mut self, step: Step, claim: C) {
        self.push(step, vec![claim], None);
    }

    /// Requires one of `options`, and lets the last of them explain a failure.
    pub fn require_any(&mut self, step: Step, options: Vec<C>) {
        self.push(step, options, None);
    }

    /// Requires one of `options`, and explains a failure with `reason`.
    pub fn require_or(&mut self, step: Step, options: Vec<C>, reason: fmt::Arguments) {
        self.push(step, options, Some(reason));
    }

    pub fn refute(&mut self, step: Step, reason: fmt::Arguments) {
        self.push(step, Vec::new(), Some(reason));
    }

    /// Counts work that states no need. Returns false once a loop should give up, as the comparison then will.
    pub fn spend(&mut self, steps: usize) -> bool {
        self.steps = self.steps.saturating_add(steps);
        self.steps <= MAX_COMPARISON_STEPS
    }

    fn push(&mut self, step: Step, options: Vec<C>, reason: Option<fmt::Arguments>) {
        if !self.spend(options.len().max(1)) {
            return;
        }
        let step = match step {
            Step::Field(name) if self.explaining => format!(".{}", abbreviate(name, 200)),
            Step::Items if self.explaining => "[]".to_owned(),
            Step::Values if self.explaining => ".*".to_owned(),
            _ => String::new(),
        };
        let reason = reason.filter(|_| self.explaining).map(|reason| abbreviate(&reason.to_string(), 500));
        self.needs.push(Need { options, step, reason });
    }
}

/// Explains why `claim` does not hold, with paths that begin with `root`. Returns nothing if it holds.
pub(crate) fn incompatibilities<R: Rules>(rules: &R, claim: R::Claim, root: &str) -> Vec<Incompatibility> {
    let mut solver = Solver { rules, ids: HashMap::new(), claims: Vec::new(), tasks: Vec::new(), steps: 0 };
    let mut found = Vec::new();
    if solver.explain(claim, root, &mut found).is_err() && found.is_empty() {
        let reason = format!("the schemas cannot be compared within {MAX_COMPARISON_STEPS} steps");
        found.push(Incompatibility { path: String::new(), reason });
    }
    found
}

struct TooMuchWork;

struct Solver<'a, R: Rules> {
    rules: &'a R,
    ids: HashMap<R::Claim, usize>,
    claims: Vec<ClaimState<R::Claim>>,
    tasks: Vec<Task<R::Claim>>,
    steps: usize,
}

struct ClaimState<C> {
    refuted: bool,
    /// The needs that rest on this claim, and must try their next option if it is refuted.
    dependents: Vec<Task<C>>,
}

enum Task<C> {
    Examine { id: usize, claim: C },
    TryNextOption { owner: usize, options: std::vec::IntoIter<C> },
}

impl<R: Rules> Solver<'_, R> {
    /// Goes through the refuted claims breadth first, so that each fault is reported once and by its shortest path.
    fn explain(&mut self, claim: R::Claim, root: &str, found: &mut Vec<Incompatibility>) -> Result<(), TooMuchWork> {
        if self.any_holds(std::slice::from_ref(&claim))? {
            return Ok(());
        }
        let mut seen = HashSet::from([claim.clone()]);
        let mut queue = VecDeque::from([(claim, root.to_owned())]);
        while let Some((claim, path)) = queue.pop_front() {
            for Need { mut options, step, reason } in self.examine(&claim, true)? {
                if self.any_holds(&options)? {
                    continue;
                }
                let path = extend(&path, &step);
                if let Some(reason) = reason {
                    let incompatibility = Incompatibility { path, reason };
                    if !found.contains(&incompatibility) {
                        found.push(incompatibility);
                    }
                    if found.len() == MAX_INCOMPATIBILITIES {
                        return Ok(());
                    }
                } else if let Some(cause) = options.pop().filter(|cause| seen.insert(cause.clone())) {
                    queue.push_back((cause, path));
                }
            }
        }
        if found.is_empty() {
            let reason = "the reader does not accept everything that the writer does".to_owned();
            found.push(Incompatibility { path: root.to_owned(), reason });
        }
        Ok(())
    }

    fn any_holds(&mut self, options: &[R::Claim]) -> Result<bool, TooMuchWork> {
        for option in options {
            let id = self.id(option.clone());
            self.run()?;
            if !self.claims[id].refuted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn run(&mut self) -> Result<(), TooMuchWork> {
        while let Some(task) = self.tasks.pop() {
            match task {
                Task::Examine { id, claim } => {
                    let needs = self.examine(&claim, false)?;
                    if needs.iter().any(|need| need.options.is_empty()) {
                        self.refute(id);
                    } else {
                        let task = |need: Need<_>| Task::TryNextOption { owner: id, options: need.options.into_iter() };
                        self.tasks.extend(needs.into_iter().rev().map(task));
                    }
                }
                Task::TryNextOption { owner, .. } if self.claims[owner].refuted => {}
                Task::TryNextOption { owner, mut options } => match options.next().map(|option| self.id(option)) {
                    None => self.refute(owner),
                    Some(id) if self.claims[id].refuted => self.tasks.push(Task::TryNextOption { owner, options }),
                    Some(id) => self.claims[id].dependents.push(Task::TryNextOption { owner, options }),
                },
            }
        }
        Ok(())
    }

    fn examine(&mut self, claim: &R::Claim, explaining: bool) -> Result<Vec<Need<R::Claim>>, TooMuchWork> {
        let mut needs = Needs { needs: Vec::new(), steps: self.steps, explaining };
        self.rules.examine(claim, &mut needs);
        self.steps = needs.steps;
        if self.steps > MAX_COMPARISON_STEPS { Err(TooMuchWork) } else { Ok(needs.needs) }
    }

    fn id(&mut self, claim: R::Claim) -> usize {
        *self.ids.entry(claim).or_insert_with_key(|claim| {
            let id = self.claims.len();
            self.claims.push(ClaimState { refuted: false, dependents: Vec::new() });
            self.tasks.push(Task::Examine { id, claim: claim.clone() });
            id
        })
    }

    fn refute(&mut self, id: usize) {
        self.claims[id].refuted = true;
        self.tasks.append(&mut self.claims[id].dependents);
    }
}

/// Adds a step to a path. A very long path keeps its end, which names the field.
fn extend(path: &str, step: &str) -> String {
    const MAX_PATH_BYTES: usize = 500;
    let path = if path.is_empty() { step.strip_prefix('.').unwrap_or(step).to_owned() } else { [path, step].concat() };
    match path.len().checked_sub(MAX_PATH_BYTES) {
        Some(excess) => format!("...{}", &path[path.ceil_char_boundary(excess)..]),
        None => path,
    }
}
