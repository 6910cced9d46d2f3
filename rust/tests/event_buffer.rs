// SPDX-License-Identifier: GPL-2.0

//! The event buffer.

use super::contents;
use crate::worker::event_buffer::{EventBuffer, Full};
use kernel::prelude::*;

#[kunit_tests(oprofile_event_buffer)]
mod tests {
    use super::*;

    #[test]
    fn a_record_goes_in_whole_or_not_at_all() -> Result {
        let mut buffer = EventBuffer::new(6, 2)?;
        assert_eq!(buffer.push(&[1, 2, 3]), Ok(()));
        assert_eq!(buffer.compose(|out| out.words(&[4, 5])), Err(Full(2)));
        buffer.release_reserve();
        assert_eq!(buffer.compose(|out| out.words(&[6, 7, 8])), Ok(()));
        assert_eq!(contents(&mut buffer)?, [1, 2, 3, 6, 7, 8]);
        Ok(())
    }

    #[test]
    fn a_word_that_is_partly_read_is_not_overwritten() -> Result {
        let mut buffer = EventBuffer::new(4, 0)?;
        assert_eq!(buffer.push(&[1, 2, u64::MAX]), Ok(()));
        assert_eq!(buffer.read(21, |_| Ok(()))?, 21);
        assert_eq!(buffer.push(&[4, 5, 6, 7]), Err(Full(4)));
        assert_eq!(buffer.push(&[4, 5, 6]), Ok(()));
        let whole = |bytes: &[u8]| {
            bytes
                .iter()
                .all(|&byte| byte == 0xff)
                .then_some(())
                .ok_or(EIO)
        };
        assert_eq!(buffer.read(3, whole)?, 3);
        assert_eq!(contents(&mut buffer)?, [4, 5, 6]);
        Ok(())
    }

    #[test]
    fn a_failed_read_loses_nothing() -> Result {
        let mut buffer = EventBuffer::new(4, 0)?;
        assert_eq!(buffer.push(&[1, 2]), Ok(()));
        assert_eq!(buffer.read(16, |_| Err(EFAULT)), Err(EFAULT));
        assert_eq!(contents(&mut buffer)?, [1, 2]);
        Ok(())
    }
}
