// SPDX-License-Identifier: GPL-2.0

//! Stacks that no interrupt's registers lead to, in the form that the sampler walks.

use crate::abi::{self, RuntimeAddress, StackEnd};
use crate::sampler::{Interrupted, Pc, Stack};
use crate::sources::Architecture;
use crate::sys::thread::{Parked, Snapshot};
use core::marker::PhantomData;

/// A stack with the words of an attachment, and perhaps with a stand-in for its task.
pub(super) struct Attached<'a, I> {
    pub(super) at: I,
    pub(super) words: &'a [u64],
    pub(super) stand_in: Option<&'a abi::Task>,
}

impl<I: Interrupted> Interrupted for Attached<'_, I> {
    fn pc(&self) -> Pc {
        self.at.pc()
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        self.at.backtrace(stack)
    }

    fn attachment(&self) -> &[u64] {
        self.words
    }

    fn stand_in(&self) -> Option<&abi::Task> {
        self.stand_in
    }
}

/// Whose stack a snapshot is.
pub(super) enum Owner<'a> {
    /// The current task's.
    Current,
    /// Another task's, which may wake up and change its stack while that is being walked.
    Parked(&'a Parked<'a>),
    /// That of a kernel thread or of an interrupt's handler, which has no user frames. It may be known
    /// which instruction the handler has interrupted.
    Kernel(Option<RuntimeAddress>),
    /// One that may tell what an unrelated process was doing. Only its innermost frame is taken.
    Hidden,
}

/// The stack of a snapshot, whose user frames are walked as architecture `A` does.
pub(super) struct Saved<'a, A> {
    snapshot: &'a Snapshot,
    owner: Owner<'a>,
    architecture: PhantomData<A>,
}

impl<'a, A: Architecture> Saved<'a, A> {
    pub(super) fn new(snapshot: &'a Snapshot, owner: Owner<'a>) -> Self {
        Self {
            snapshot,
            owner,
            architecture: PhantomData,
        }
    }

    fn user_stack(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        if !stack.goes_on_in_user()? {
            return Ok(());
        }
        let registers = A::registers(&self.snapshot.user);
        let Pc::User(pc) = registers.pc() else {
            return Err(StackEnd::NoUserState);
        };
        stack.user(pc)?;
        registers.backtrace(stack)
    }
}

impl<A: Architecture> Interrupted for Saved<'_, A> {
    fn pc(&self) -> Pc {
        let innermost = self.snapshot.addresses().next();
        let call = |address: u64| address.wrapping_sub(A::follows_call(address).into());
        Pc::Kernel(RuntimeAddress(innermost.map_or(0, call)))
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        for address in self.snapshot.addresses().skip(1).map(RuntimeAddress) {
            let is_call = A::follows_call(address.0);
            match self.owner {
                Owner::Hidden => return Err(StackEnd::NotWalked),
                // The code that a handler has interrupted had no part in what the handler did.
                Owner::Kernel(interrupted) if !is_call || interrupted == Some(address) => {
                    return Ok(())
                }
                _ if is_call => stack.kernel_caller(address)?,
                _ => stack.kernel(address)?,
            }
        }
        if self.snapshot.is_cut() || self.snapshot.addresses().next().is_none() {
            return Err(StackEnd::KernelUnwinder);
        }
        match self.owner {
            Owner::Kernel(_) | Owner::Hidden => Ok(()),
            Owner::Current => self.user_stack(stack),
            Owner::Parked(parked) => {
                let walked = self.user_stack(stack);
                if parked.has_run() {
                    stack.forget_user_frames();
                    return Err(StackEnd::Unreadable);
                }
                walked
            }
        }
    }
}
