//! Each thread's stock of free slots, which spares all but a few allocations the lock of their class.

use std::cell::RefCell;

use super::evacuation::Evacuation;
use super::slabs::{Class, Slot};

/// The most bytes that a thread stocks of one class: what a batch of writes frees, and the next takes.
const MAX_STOCK: usize = 256 << 10;
/// How many slots are fetched at a time. A thread that only frees keeps no more than this, since
/// each may be all that keeps a slab from going back.
const HANDFUL: usize = 64;

#[derive(Default)]
struct Stock {
    slots: Vec<Slot>,
    /// It has overflowed, and nothing has been taken since.
    is_draining: bool,
}

struct Stocks([Stock; Class::COUNT]);

impl Stocks {
    fn flush(&mut self) {
        for (class, stock) in Class::all().zip(&mut self.0) {
            if !stock.slots.is_empty() {
                class.give_back(stock.slots.drain(..));
            }
        }
    }
}

impl Drop for Stocks {
    fn drop(&mut self) {
        self.flush();
    }
}

thread_local! {
    static STOCKS: RefCell<Stocks> = const {
        RefCell::new(Stocks([const { Stock { slots: Vec::new(), is_draining: false } }; _]))
    };
}

/// A thread that is ending has no stocks any more, and gets one for a single use.
#[inline]
fn with_stock<T>(class: Class, work: impl Fn(&mut Stock) -> T) -> T {
    STOCKS.try_with(|stocks| work(&mut stocks.borrow_mut().0[class.position()])).unwrap_or_else(
        |_| {
            let mut stock = Stock::default();
            let result = work(&mut stock);
            class.give_back(stock.slots);
            result
        },
    )
}

/// Gives back all that this thread stocks.
pub fn flush() {
    STOCKS.with_borrow_mut(Stocks::flush);
}

#[inline]
pub fn allocate(class: Class) -> Slot {
    with_stock(class, |stock| {
        stock.is_draining = false;
        if stock.slots.is_empty() {
            class.take(HANDFUL, &mut stock.slots);
        }
        stock.slots.pop().expect("a class gives at least one slot")
    })
}

#[inline]
pub fn release(class: Class, slot: Slot) {
    // From the stock, a slot of a slab that is being emptied would be used again.
    if Evacuation::is_under_way() {
        return class.give_back([slot]);
    }
    with_stock(class, |stock| {
        stock.slots.push(slot);
        let len = stock.slots.len();
        if len * class.size() > MAX_STOCK || stock.is_draining && len > HANDFUL {
            stock.is_draining = true;
            class.give_back(stock.slots.drain(..));
        }
    });
}
