//! Bounds how many tests have hosts at once. A cluster that starts takes a core, and most of a gigabyte.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

const MOST: usize = 4;

static TAKEN: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

thread_local! {
    static HELD: RefCell<Weak<Slot>> = const { RefCell::new(Weak::new()) };
}

pub(super) struct Slot;

impl Slot {
    /// A test's hosts share one slot, so that two tests cannot each hold one and wait for another. The wait is bounded
    /// by the deadlines of the tests ahead.
    pub(super) fn take() -> Rc<Self> {
        HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let limit = thread::available_parallelism().map_or(1, usize::from).min(MOST);
            let taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
            *FREED.wait_while(taken, |taken| *taken >= limit).unwrap_or_else(PoisonError::into_inner) += 1;
            let slot = Rc::new(Self);
            HELD.set(Rc::downgrade(&slot));
            slot
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        FREED.notify_one();
    }
}
