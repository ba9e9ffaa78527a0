# frozen_string_literal: true

module OncevmRunner
  # Compiles the job's source, and does what Ruby does only for the file on its command line.
  module Script
    USES_PRISM = RUBY_DESCRIPTION.include?("+PRISM")
    FIRST_READ_BYTES = 32_768
    ONLY_WARNINGS = /\A#!(?:(?! -).)*ruby -w\n/n
    # Options, another interpreter, a carriage return, or a byte order mark before it.
    UNUSUAL_SHEBANG = /\A#!(?:(?!.*ruby)|.*ruby.* -|.*\r$)|\A\xEF\xBB\xBF#!/n
    END_MARKER = /^__END__(?:\r?\n|\z)/n
    # These end a program too, and leave it without DATA.
    END_CHARACTER = /[\0\x04\x1a]/n

    class << self
      def open(name)
        @file = File.open(name)
      end

      def close = @file.close

      # `compile_file` uses the older parser even where Prism is the default.
      def compile_file(path) = USES_PRISM ? CODE.compile_file_prism(path) : CODE.compile_file(path)

      # Returns nil if only a cold start can run the file.
      def compile
        source = read
        return unless apply_shebang(source)

        marker = find_end_marker(source)
        return if marker&.pre_match&.match?(END_CHARACTER)

        close unless marker
        code = compile_file(@file.path)
        define_data(marker) if marker
        code
      rescue SyntaxError => e
        e.set_backtrace([])
        raise
      rescue ArgumentError, EncodingError
        # A bad encoding, which Ruby reports in another way for its main file.
        nil
      end

      private

      def read
        start = @file.pread(FIRST_READ_BYTES, 0)
        start.bytesize < FIRST_READ_BYTES ? start : File.binread(@file.path)
      rescue EOFError
        ""
      end

      # Of the options of a `#!` line, only `-w` can be applied this late.
      def apply_shebang(source)
        return !source.match?(UNUSUAL_SHEBANG) unless source.match?(ONLY_WARNINGS)

        Warning[:deprecated] = true unless USES_PRISM
        $VERBOSE = true
      end

      # Such a line may be within a string or a comment. What comes before it is then incomplete.
      def find_end_marker(source)
        offset = 0
        while (marker = END_MARKER.match(source, offset))
          return marker if complete?(marker.pre_match)

          offset = marker.end(0)
        end
      end

      def complete?(source)
        quietly { CODE.compile(source.force_encoding(Encoding::UTF_8)) }
      rescue SyntaxError
        false
      end

      def define_data(marker)
        @file.seek(marker.end(0))
        imitate_old_parser(marker.pre_match) unless USES_PRISM
        Object.const_set(:DATA, @file)
      end

      # It reads the program through DATA, and a `#!` line twice.
      def imitate_old_parser(source)
        @file.set_encoding(encoding_of(source))
        @file.lineno = source.count("\n") + (source.start_with?("#!") ? 2 : 1)
      end

      def encoding_of(source)
        comments = source[/\A(?:\xEF\xBB\xBF)?(?:[ \t]*#.*\n){0,2}/n]
        quietly { CODE.compile("#{comments.force_encoding(Encoding::UTF_8)}__ENCODING__").eval }
      end

      def quietly
        verbose = $VERBOSE
        $VERBOSE = nil
        yield
      ensure
        $VERBOSE = verbose
      end
    end
  end
end
