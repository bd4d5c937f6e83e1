//! Runs every process's tasks inside one tokio task, in an order that the seed draws. Tokio supplies only the timers.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::LocalBoxFuture;
use rand::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// The id of a simulated process. A node gets a new one each time it restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pid(u64);

/// The process that runs everything outside the product: the store, the network and the clients. It is never paused or
/// killed.
pub const OUTSIDE: Pid = Pid(0);

#[derive(Default)]
struct Tasks {
    /// Every task by its id, with the process that owns it. A task's future is taken out while it is polled.
    all: BTreeMap<u64, (Pid, Option<Task>)>,
    woken: BTreeSet<u64>,
    /// The paused processes, each with the tasks that have been woken during its pause.
    paused: BTreeMap<Pid, Vec<u64>>,
    dead: BTreeSet<Pid>,
    /// The last id that was given to a task or a process.
    last_id: u64,
    /// Wakes the tokio task in which all these tasks run.
    driver: Option<Waker>,
}

type Task = (LocalBoxFuture<'static, ()>, Waker);

/// Wakes the task with this id.
struct TaskWaker(u64);

/// After this many polls with no virtual time passing, some task must be in a busy loop.
const MAX_POLLS_PER_INSTANT: u32 = 1_000_000;

thread_local! {
    static TASKS: RefCell<Tasks> = RefCell::default();
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let driver = TASKS.with_borrow_mut(|tasks| {
            tasks.woken.insert(self.0);
            tasks.driver.take()
        });
        driver.into_iter().for_each(Waker::wake);
    }
}

fn next_id() -> u64 {
    TASKS.with_borrow_mut(|tasks| {
        tasks.last_id += 1;
        tasks.last_id
    })
}

impl Pid {
    pub fn fresh() -> Self {
        Self(next_id())
    }

    /// Starts a task in this process, unless the process is dead.
    pub fn spawn(self, task: impl Future<Output = ()> + 'static) {
        if self.is_alive() {
            let id = next_id();
            let waker = Waker::from(Arc::new(TaskWaker(id)));
            TASKS.with_borrow_mut(|tasks| tasks.all.insert(id, (self, Some((Box::pin(task), waker.clone())))));
            waker.wake();
        }
    }

    /// Starts a task in this process, and returns a receiver for its result. The receiver fails if the process dies
    /// first.
    pub fn run<T: 'static, F: Future<Output = T> + 'static>(self, task: F) -> oneshot::Receiver<T> {
        let (result, receiver) = oneshot::channel();
        self.spawn(async move { _ = result.send(task.await) });
        receiver
    }

    pub fn is_alive(self) -> bool {
        TASKS.with_borrow(|tasks| !tasks.dead.contains(&self))
    }

    /// Pauses the process as SIGSTOP does. Its timers still expire, and it notices them when it resumes.
    pub fn pause(self) {
        TASKS.with_borrow_mut(|tasks| _ = tasks.paused.entry(self).or_default());
    }

    pub fn resume(self) {
        let woken = TASKS.with_borrow_mut(|tasks| tasks.paused.remove(&self));
        woken.into_iter().flatten().for_each(|id| Arc::new(TaskWaker(id)).wake());
    }

    /// Drops all the process's tasks, as SIGKILL would.
    pub fn kill(self) {
        let killed_tasks: Vec<_> = TASKS.with_borrow_mut(|tasks| {
            tasks.dead.insert(self);
            tasks.all.extract_if(.., |_, (pid, _)| *pid == self).collect()
        });
        drop(killed_tasks);
    }
}

pub fn resume_all() {
    TASKS.with_borrow(|tasks| Vec::from_iter(tasks.paused.keys().copied())).into_iter().for_each(Pid::resume);
}

/// Runs `main` to its end in virtual time, together with the tasks that it spawns. Any tasks that remain are then
/// dropped.
pub fn block_on<T: 'static>(seed: u64, main: impl Future<Output = T> + 'static) -> T {
    struct DropTasksOnExit;
    impl Drop for DropTasksOnExit {
        fn drop(&mut self) {
            drop(TASKS.take());
        }
    }
    drop(TASKS.take());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (_drop_tasks, mut rng) = (DropTasksOnExit, StdRng::seed_from_u64(seed));
        let (mut instant, mut polls) = (Instant::now(), 0);
        let drive = std::future::poll_fn(|context| {
            polls = if std::mem::replace(&mut instant, Instant::now()) == instant { polls } else { 0 };
            while let Some(id) = pick_woken_task(&mut rng, context) {
                poll(id);
                polls += 1;
                assert!(polls < MAX_POLLS_PER_INSTANT, "a task spins");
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

/// Takes a woken task at random. If there is none, it has the driver woken when there is.
fn pick_woken_task(rng: &mut StdRng, context: &Context<'_>) -> Option<u64> {
    TASKS.with_borrow_mut(|tasks| {
        let id = tasks.woken.iter().copied().choose(rng);
        match id {
            Some(id) => _ = tasks.woken.remove(&id),
            None => tasks.driver = Some(context.waker().clone()),
        }
        id
    })
}

/// Polls a task once, or puts that off if its process is paused.
fn poll(id: u64) {
    let taken = TASKS.with_borrow_mut(|tasks| {
        let (pid, task) = tasks.all.get_mut(&id)?;
        tasks.paused.get_mut(pid).map(|woken| woken.push(id)).map_or_else(|| task.take(), |()| None)
    });
    let Some((mut future, waker)) = taken else { return };
    let is_done = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
    // Dropping a future can wake other tasks, which borrows `TASKS`. So it must happen after this borrow has ended.
    let left_over = TASKS.with_borrow_mut(|tasks| match tasks.all.get_mut(&id) {
        Some((_, task)) if !is_done => task.replace((future, waker)),
        _ => tasks.all.remove(&id).and_then(|(_, task)| task).or(Some((future, waker))),
    });
    drop(left_over);
}
