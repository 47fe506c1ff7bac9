//! The runtime's thread pool for C hosts. Every model's header declares these functions.

use tensorlift_runtime::Pool;
use tensorlift_runtime::abi::Context;

/// Gives `context` a new pool of `threads`, counting the caller, or of one for each usable core if
/// that is not positive. Copies of the context share the pool.
#[unsafe(no_mangle)]
pub extern "C" fn tensorlift_start_pool(context: &mut Context, threads: i64) {
    let pool = Pool::new(threads.try_into().unwrap_or(0));
    context.workers = pool.threads() as i64;
    context.parallel_for = Some(Pool::parallel_for);
    context.pool = Box::into_raw(Box::new(pool)).cast();
}

/// Ends the threads of the context's pool, if it has one, and leaves it with one worker.
///
/// # Safety
///
/// The pool came from [`tensorlift_start_pool`], and no other context uses it any more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensorlift_stop_pool(context: &mut Context) {
    let pool = std::mem::take(&mut context.pool).cast::<Pool>();
    (context.workers, context.parallel_for) = (1, None);
    if !pool.is_null() {
        // SAFETY: the caller gives up the pool, which was boxed above.
        drop(unsafe { Box::from_raw(pool) });
    }
}
