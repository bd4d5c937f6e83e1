//! Runs every process's tasks inside one tokio task, in an order that the seed draws. Tokio supplies only the timers.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::LocalBoxFuture;
use rand::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// One life of a simulated process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pid(u64);

/// Everything outside the product: the store, the network and the clients. It is never paused or killed.
pub const OUTSIDE: Pid = Pid(0);

#[derive(Default)]
struct Tasks {
    /// A task's future is taken out while it is polled.
    all: BTreeMap<u64, (Pid, Option<Task>)>,
    woken: BTreeSet<u64>,
    /// With the tasks that were woken meanwhile.
    paused: BTreeMap<Pid, Vec<u64>>,
    dead: BTreeSet<Pid>,
    count: u64,
    driver: Option<Waker>,
}

type Task = (LocalBoxFuture<'static, ()>, Waker);

struct Alarm(u64);

/// With no time passing.
const SPIN_POLLS: u32 = 1_000_000;

thread_local! {
    static TASKS: RefCell<Tasks> = RefCell::default();
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let driver = TASKS.with_borrow_mut(|tasks| {
            tasks.woken.insert(self.0);
            tasks.driver.take()
        });
        driver.into_iter().for_each(Waker::wake);
    }
}

fn next_number() -> u64 {
    TASKS.with_borrow_mut(|tasks| {
        tasks.count += 1;
        tasks.count
    })
}

impl Pid {
    pub fn fresh() -> Self {
        Self(next_number())
    }

    pub fn spawn(self, task: impl Future<Output = ()> + 'static) {
        if self.is_alive() {
            let id = next_number();
            let waker = Waker::from(Arc::new(Alarm(id)));
            TASKS.with_borrow_mut(|tasks| tasks.all.insert(id, (self, Some((Box::pin(task), waker.clone())))));
            waker.wake();
        }
    }

    /// Spawns at once. The result is `None` if the process dies first.
    pub fn run<T: 'static, F: Future<Output = T> + 'static>(self, task: F) -> oneshot::Receiver<T> {
        let (result, receiver) = oneshot::channel();
        self.spawn(async move { _ = result.send(task.await) });
        receiver
    }

    pub fn is_alive(self) -> bool {
        TASKS.with_borrow(|tasks| !tasks.dead.contains(&self))
    }

    /// As SIGSTOP: its timers run out, and it notices when it resumes.
    pub fn pause(self) {
        TASKS.with_borrow_mut(|tasks| _ = tasks.paused.entry(self).or_default());
    }

    pub fn resume(self) {
        let woken = TASKS.with_borrow_mut(|tasks| tasks.paused.remove(&self));
        woken.into_iter().flatten().for_each(|id| Arc::new(Alarm(id)).wake());
    }

    pub fn kill(self) {
        let doomed: Vec<_> = TASKS.with_borrow_mut(|tasks| {
            tasks.dead.insert(self);
            tasks.all.extract_if(.., |_, (pid, _)| *pid == self).collect()
        });
        drop(doomed);
    }
}

pub fn resume_all() {
    TASKS.with_borrow(|tasks| Vec::from_iter(tasks.paused.keys().copied())).into_iter().for_each(Pid::resume);
}

/// Runs `main` to its end, and whatever it spawns until then.
pub fn block_on<T: 'static>(seed: u64, main: impl Future<Output = T> + 'static) -> T {
    struct Cleaner;
    impl Drop for Cleaner {
        fn drop(&mut self) {
            drop(TASKS.take());
        }
    }
    drop(TASKS.take());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (_cleaner, mut rng) = (Cleaner, StdRng::seed_from_u64(seed));
        let (mut instant, mut polls) = (Instant::now(), 0);
        let drive = std::future::poll_fn(|context| {
            polls = if std::mem::replace(&mut instant, Instant::now()) == instant { polls } else { 0 };
            while let Some(id) = pick(&mut rng, context) {
                poll(id);
                polls += 1;
                assert!(polls < SPIN_POLLS, "a task spins");
            }
            Poll::<()>::Pending
        });
        tokio::select! {
            biased;
            result = OUTSIDE.run(main) => result.unwrap(),
            () = tokio::task::unconstrained(drive) => unreachable!(),
        }
    })
}

fn pick(rng: &mut StdRng, context: &Context<'_>) -> Option<u64> {
    TASKS.with_borrow_mut(|tasks| {
        let id = tasks.woken.iter().copied().choose(rng);
        match id {
            Some(id) => _ = tasks.woken.remove(&id),
            None => tasks.driver = Some(context.waker().clone()),
        }
        id
    })
}

fn poll(id: u64) {
    let taken = TASKS.with_borrow_mut(|tasks| {
        let (pid, task) = tasks.all.get_mut(&id)?;
        tasks.paused.get_mut(pid).map(|woken| woken.push(id)).map_or_else(|| task.take(), |()| None)
    });
    let Some((mut future, waker)) = taken else { return };
    let is_done = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
    // Dropping a future wakes others, so it happens outside the borrow.
    let left_over = TASKS.with_borrow_mut(|tasks| match tasks.all.get_mut(&id) {
        Some((_, task)) if !is_done => task.replace((future, waker)),
        _ => tasks.all.remove(&id).and_then(|(_, task)| task).or(Some((future, waker))),
    });
    drop(left_over);
}
