// SPDX-License-Identifier: MIT OR Apache-2.0
package work;

import java.util.function.LongUnaryOperator;

/**
 * Loads a class again and again under new names, runs each, and throws its loader away, so that
 * a small code cache gives the same addresses to other methods.
 *
 * <p>Arguments: how many classes, and how many calls of each. For each it prints the
 * CLOCK_MONOTONIC times between which the main thread ran nothing else, and the class's name.
 */
public class Reuse {
    public static class Body0000 implements LongUnaryOperator {
        public long applyAsLong(long rounds) {
            long x = rounds;
            for (long i = 0; i < rounds; i++) {
                x = x * 31 + (x >>> 9 ^ i);
            }
            return x;
        }
    }

    static class Loader extends ClassLoader {
        Class<?> define(byte[] bytes) {
            return defineClass(null, bytes, 0, bytes.length);
        }
    }

    static long sink;

    static void run(LongUnaryOperator body, long calls) {
        long begin = System.nanoTime();
        for (long i = 0; i < calls; i++) {
            sink += body.applyAsLong(50_000);
        }
        long end = System.nanoTime();
        System.out.println(begin + " " + end + " " + body.getClass().getName());
    }

    public static void main(String[] arguments) throws Exception {
        byte[] bytes = Reuse.class.getResourceAsStream("Reuse$Body0000.class").readAllBytes();
        String template = new String(bytes, "ISO-8859-1");
        for (int i = 1; i <= Integer.parseInt(arguments[0]); i++) {
            String renamed = template.replace("Body0000", "Body" + ("" + (10000 + i)).substring(1));
            Class<?> body = new Loader().define(renamed.getBytes("ISO-8859-1"));
            run((LongUnaryOperator) body.getConstructor().newInstance(), Long.parseLong(arguments[1]));
            body = null;
            System.gc();
        }
    }
}
