use super::*;
use flatmul_numerics::Noise;

const WINDOW: usize = 20;

fn pool(windows: &[Option<usize>], pages: usize) -> Pool {
    Pool::new(windows.to_vec(), Demand { sequences: 4, tokens: pages * PAGE_TOKENS, rows: 24, undo: 3 })
}

/// Caches `sequence` as a scheduler would. Gives the table, and how many tokens it found in the pool.
fn cache(pool: &mut Pool, sequence: &[u32]) -> (Table, usize) {
    let mut table = pool.table(sequence.len());
    pool.adopt(&mut table, sequence);
    let found = table.len();
    for piece in sequence[found..].chunks(24) {
        assert!(pool.grow(&mut table, piece.len()));
        pool.share(&mut table, sequence);
    }
    (table, found)
}

#[test]
fn a_prefix_is_shared_in_whole_pages_and_outlasts_its_sequence() {
    let (mut pool, text) = (pool(&[None], 8), Vec::from_iter(0..70));
    let (mut first, _) = cache(&mut pool, &text);
    let (mut second, found) = cache(&mut pool, &[&text[..40], &[0; 10]].concat());
    assert_eq!((found, &second.pages[0][..2]), (32, &first.pages[0][..2]));
    // The same tokens after other ones have other keys.
    assert_eq!(cache(&mut pool, &text[16..32]).1, 0);
    assert!(!pool.grow(&mut second, 24) && !pool.truncate(&mut second, 47));

    pool.release(&mut first);
    // That takes the unnamed page, and then the first sequence's last full one.
    assert!(pool.grow(&mut second, 24) && pool.grow(&mut second, 16));
    pool.adopt(&mut first, &text);
    assert_eq!(first.len(), 48);
}

#[test]
fn a_window_gives_back_its_old_pages() {
    let mut pool = pool(&[Some(WINDOW)], 4);
    let text = Vec::from_iter(0..1000);
    let (mut table, _) = cache(&mut pool, &text);
    assert!(!pool.truncate(&mut table, 900));
    pool.release(&mut table);
    assert_eq!(cache(&mut pool, &text).1, 992);
}

/// Sequences with common prefixes come, grow, are cut back and go. Each slot remembers the prefix that was written to it,
/// and every query must find its own prefixes in all the slots that it sees.
#[test]
fn every_query_finds_its_own_keys() {
    let windows = [None, Some(1), Some(WINDOW)];
    let (mut pool, mut draws) = (pool(&windows, 14), (0..).map(|index| Noise::new(1).bits(index) as usize));
    let mut below = |bound: usize| draws.next().unwrap() % bound;
    let mut slots = vec![vec![Vec::new(); 14 * PAGE_TOKENS]; windows.len()];
    let mut sequences: Vec<_> = (0..4).map(|_| (pool.table(150), Vec::new())).collect();
    let (mut found, mut refused) = (0, 0);
    for _ in 0..3000 {
        let (table, text) = &mut sequences[below(4)];
        if table.len() == text.len() {
            let (fork, branch) = (below(120), 1 + below(2) as u32);
            *text = (0..1 + below(150)).map(|at| if at < fork { 0 } else { branch }).collect();
            pool.adopt(table, &text[..text.len() - 1]);
            found += table.len();
        }
        // The last tokens are wrong guesses.
        let (start, wrong) = (table.len(), below(4));
        let end = text.len().min(start + 1 + below(21));
        let (fed, had_room) = ([&text[..end], &vec![9; wrong]].concat(), pool.has_room(table, end + wrong));
        if !pool.grow(table, fed.len() - start) {
            assert!(!had_room);
            pool.release(table);
            refused += 1;
            continue;
        }
        for ((slots, pages), window) in slots.iter_mut().zip(table.pages()).zip(windows) {
            let slot = |at: usize| pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
            (start..fed.len()).for_each(|at| slots[slot(at)] = fed[..=at].to_vec());
            let first = window.map_or(0, |keys| (start + 1).saturating_sub(keys));
            assert!((first..fed.len()).all(|at| slots[slot(at)] == fed[..=at]));
        }
        assert!(pool.truncate(table, end));
        pool.share(table, text);
    }
    assert!(found > 1000 && refused > 50, "{found} tokens were found, and {refused} steps refused");
    sequences.iter_mut().for_each(|(table, _)| pool.release(table));
    for (group, window) in pool.groups.iter().zip(windows) {
        assert_eq!(group.free_pages(), pool.demand.pages(window));
    }
}
