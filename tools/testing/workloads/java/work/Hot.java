// SPDX-License-Identifier: MIT OR Apache-2.0
package work;

import java.io.FileInputStream;
import java.io.IOException;

/**
 * Spends its time in compiled Java, and through native code in the kernel.
 *
 * <p>It prints "warm" once its methods have been called often enough to be compiled, runs
 * for the milliseconds that it is given, and then waits for its input to end.
 */
public class Hot {
    static long sink;

    static long mix(long x) {
        return (x ^ x >>> 7) * 31 + x / (x & 255 | 1); // the hot line
    }

    static long crunch(long x, String[] unused) {
        for (int i = 0; i < 2000; i++) {
            x = mix(x + i); // the call
        }
        return x;
    }

    static void round(FileInputStream random, byte[] buffer) throws IOException {
        for (int i = 0; i < 20; i++) {
            sink = crunch(sink, null);
        }
        random.read(buffer);
    }

    public static void main(String[] arguments) throws IOException {
        FileInputStream random = new FileInputStream("/dev/urandom");
        byte[] buffer = new byte[8192];
        for (int i = 0; i < 300; i++) {
            round(random, buffer);
        }
        System.out.println("warm");
        long end = System.nanoTime() + Long.parseLong(arguments[0]) * 1_000_000;
        while (System.nanoTime() < end) {
            round(random, buffer);
        }
        System.in.read();
    }
}
