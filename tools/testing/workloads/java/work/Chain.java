// SPDX-License-Identifier: MIT OR Apache-2.0
package work;

/** Calls a chain of tiny methods, which are mostly prologue and epilogue, for some milliseconds. */
public class Chain {
    static int third(int n) { return n * 31; }
    static int second(int n) { return third(n) + 2; }
    static int first(int n) { return second(n) + 1; }

    static int loop() {
        int sum = 0;
        for (int n = 0; n < 10000; n++) sum = first(sum);
        return sum;
    }

    public static void main(String[] arguments) {
        long end = System.currentTimeMillis() + Long.parseLong(arguments[0]);
        while (System.currentTimeMillis() < end) loop();
    }
}
